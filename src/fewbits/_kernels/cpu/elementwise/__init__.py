"""Casts, `glu` and the norms."""
