"""The W4A16 GEMV: up to 16 rows of 16-bit floats by 4-bit weights, in one launch."""
