"""A vLLM platform that runs the official CUDA wheel on a CPU, without its compiled extensions.

The scheduler, the pages, the loaders and the compiler are vLLM's own, and its Triton kernels run in the interpreter.
"""


def name():
    return "host_platform.host.Host"
