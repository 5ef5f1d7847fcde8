"""Prints what the installed vLLM requires, less what only a GPU can use. `make test-vllm` installs that."""

from importlib.metadata import requires

OF_GPUS = ("torch", "PyNv", "flashinfer", "apache-tvm", "tilelang", "nvidia", "nvtx", "fastsafe", "instanttensor")
OF_GPUS += ("quack", "tokenspeed", "humming")

print(*(each for each in requires("vllm") if not each.startswith(OF_GPUS) and "extra ==" not in each), sep="\n")
