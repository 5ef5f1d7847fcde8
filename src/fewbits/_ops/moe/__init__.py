"""`moe`, and the steps of its backward pass."""
