"""Ordinary PyTorch elementwise code, turned into a program that runs inside the kernel that consumes it."""

from fewbits._fusion import activations
from fewbits._fusion.fused import Fused, broadcast_shapes, check_operand, fuse
from fewbits._fusion.text import inline

__all__ = ["Fused", "activations", "broadcast_shapes", "check_operand", "fuse", "inline"]
