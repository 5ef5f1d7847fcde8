"""The GEMM whose operands wgmma both takes from shared memory as they are stored: W8A8 in FP8 or int8, and 16 bits."""
