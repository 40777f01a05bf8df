"""Published weights: where their files are, which tensor of a model each one fills, and reading any range of it."""
