"""`gemm` and `grouped_gemm`, and the products of their backward pass."""
