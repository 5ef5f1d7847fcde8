"""The W4A16 GEMM of NVIDIA GPUs from sm80 on, in Gluon: `cp.async` and `mma.sync`, written for one thread."""
