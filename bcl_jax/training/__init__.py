"""The compiled loop, evaluation and metrics."""
