"""Matching the layers of a model with the tensors of a checkpoint."""
