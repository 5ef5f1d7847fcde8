"""The GEMM for every pairing of formats."""
