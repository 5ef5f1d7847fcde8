"""The fast path of `generate`."""
