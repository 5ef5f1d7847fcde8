"""Changing a model's layers in place, and changing them back."""
