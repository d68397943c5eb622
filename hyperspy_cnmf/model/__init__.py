"""The core types: block reader, noise model, observation, low-rank model and fit result."""
