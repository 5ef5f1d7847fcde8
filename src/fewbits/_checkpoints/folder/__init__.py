"""Reading a model's folder: which files count, its config and its tensors."""
