"""What the defaults score on five streams, with nothing tuned."""
