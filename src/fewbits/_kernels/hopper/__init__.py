"""Gluon kernels for sm90: TMA, wgmma and warp specialisation."""

from fewbits._kernels.hopper.gemm.plan import plan_gemm, unsupported_reason

__all__ = ["plan_gemm", "unsupported_reason"]
