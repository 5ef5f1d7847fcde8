"""`gemm` and `grouped_gemm`, and their dgrad and wgrad."""
