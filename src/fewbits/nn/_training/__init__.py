"""Layers that keep master weights and run all three products in low precision."""
