"""The GEMM whose weights are dequantized in registers, where wgmma takes them: W4A16, W8A16, MX and NVFP4."""
