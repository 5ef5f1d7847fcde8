"""A GEMV for few rows, and a panel GEMM for many."""
