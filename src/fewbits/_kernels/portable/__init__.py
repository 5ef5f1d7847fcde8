"""Plain Triton kernels, for any NVIDIA or AMD GPU."""
