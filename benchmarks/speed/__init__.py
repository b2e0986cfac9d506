"""This library beside the machine's limit and a lean PyTorch rival. See docs/performance.md."""
