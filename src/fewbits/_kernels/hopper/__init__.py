"""Gluon kernels for sm90: TMA, wgmma and warp specialisation."""

from fewbits._kernels.hopper.gemm.plan import obstacle, plan_gemm

__all__ = ["obstacle", "plan_gemm"]
