"""Gluon kernels for sm90: TMA, wgmma and warp specialisation."""
