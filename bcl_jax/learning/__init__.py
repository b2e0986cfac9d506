"""What every method shares: the Learner protocol, scenarios, memories and optimisers."""
