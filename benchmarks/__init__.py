"""Checks results, then times fewbits and whichever peers are installed in one run."""
