"""Speed against a PyTorch baseline and the machine's matmul throughput. See README.md."""
