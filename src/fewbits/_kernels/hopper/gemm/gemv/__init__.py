"""The GEMV for up to 16 rows of 16-bit floats by MXFP4 or NVFP4 weights, in one launch."""
