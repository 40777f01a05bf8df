"""Who holds which ranges of which tensors, and the copies between two such layouts. It has only pure functions."""
