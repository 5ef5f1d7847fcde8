"""`quantize`, `dequantize` and cast-transpose."""
