"""A frozen layer's weight: a tensor that reads as its values and holds its codes."""
