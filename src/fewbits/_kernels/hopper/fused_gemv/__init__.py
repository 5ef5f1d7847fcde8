"""The GEMV of a decoding step, with its norm, quantization and routing inside."""
