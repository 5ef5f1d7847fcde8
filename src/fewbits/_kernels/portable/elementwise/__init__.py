"""Casts, `glu`, the norms and most of softmax."""
