"""Tensors that end at a guard page, and other processes."""

import ctypes
import mmap
import os
import subprocess
import sys

import pytest
import torch

needs_mprotect = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


def before_a_guard_page(tensor):
    """A copy of the tensor that ends where memory that must not be touched begins."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def run_python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
