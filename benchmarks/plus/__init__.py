"""The studies in docs/accuracy.md. README.md records their trials."""
