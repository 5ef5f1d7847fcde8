"""The kernels of a traced graph that write new tokens to a KV cache."""
