"""Flash attention and flash-dequantizing, with GQA, over a KV cache of 8 or 16 bits."""
