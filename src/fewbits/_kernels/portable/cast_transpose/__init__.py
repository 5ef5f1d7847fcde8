"""Quantizing a matrix and its transpose from one read."""
