"""The figures in docs/choosing.md and docs/bcl_plus.md."""
