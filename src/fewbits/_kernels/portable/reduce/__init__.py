"""Reductions, and softmax over long rows."""
