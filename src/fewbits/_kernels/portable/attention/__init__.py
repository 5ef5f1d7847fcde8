"""Flash attention and flash-decoding, with GQA, over a KV cache of 8 or 16 bits."""
