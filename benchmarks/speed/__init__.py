"""Speed against a PyTorch baseline and the machine's matmul throughput: docs/performance.md."""
