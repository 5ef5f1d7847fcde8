"""`reduce` and `softmax`."""
