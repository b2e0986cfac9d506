"""All that is written to disk: results, curves, checkpoints, learners, and a run's identity."""
