"""Compiling and launching a Triton kernel, and what a plan may know of its GPU."""
