"""Tensor-parallel styles for converted layers, and one history of delayed scaling for all ranks."""

from fewbits.parallel._history import sync_history
from fewbits.parallel._styles import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "RowwiseParallel", "sync_history"]
