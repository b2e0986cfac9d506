"""Each method is a factory `(problem, optimizer, **settings) → Learner`."""
