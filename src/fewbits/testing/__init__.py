"""Checks for your own kernels."""

from fewbits.testing._pdl import check_pdl

__all__ = ["check_pdl"]
