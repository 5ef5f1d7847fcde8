"""Runs the quantize, dequantize and requantize nodes of a graph exported for ExecuTorch on our kernels."""

from fewbits.integrations.executorch._swapped import Report, accelerate, report

__all__ = ["Report", "accelerate", "report"]
