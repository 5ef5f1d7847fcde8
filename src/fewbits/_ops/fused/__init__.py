"""The calls of a fused graph. Each has a kernel of its own where one suits, or else is made of public operations."""
