"""The product of operands that wgmma takes as they are stored: FP8, int8 and 16-bit floats."""
