"""The integer GEMMs for AVX2, AVX-512, VNNI and Arm: compiled, and run where this processor or an emulator can."""

import re

import emulated
import pytest
import torch
from gemm_check import assert_product

import fewbits as fb
from fewbits._kernels.cpu.jit.launch import Launch
from fewbits._ops.core.operation import PlanCache
from fewbits._ops.gemm import api

# Rows, and the formats of x and of w.
CASES = {
    "panel-4": (9, "int8[1,32]", "int4[1,32]:scale=f16"),
    "panel-8": (9, "int8_row", "uint8[1,64]:zero_point=True"),
    "gemv_32": (1, "int8[1,32]", "uint4[1,32]:scale=f16:zero_point=True"),
    "gemv-4": (2, "int8[1,64]", "int4_1x128"),
    "gemv-8": (1, "int8_row", "int8_row"),
    "transposed": (2, "int8[1,32]", "uint4[1,32]:zero_point=True"),
}
# These share all but a few lines with another processor.
FEWER = dict.fromkeys(("haswell", "skylake-avx512"), ("panel-4", "panel-8", "gemv_32", "transposed"))
FEWER |= dict.fromkeys(("alderlake", "cortex-a72"), ("panel-4", "gemv_32"))


@pytest.mark.parametrize(
    ("processor", "case"),
    [(each, case) for each in emulated.PROCESSORS for case in FEWER.get(each.name, CASES)],
    ids=lambda each: getattr(each, "name", each),
)
def test_an_integer_gemm(processor, case, monkeypatch, tmp_path):
    (rows, *formats), launches = CASES[case], []
    shape = rows, 32 if case == "transposed" else 19
    x, w = (fb.quantize(torch.randn(size, 576) + 0.5, each) for size, each in zip(shape, formats, strict=True))
    if case == "transposed":
        w = fb.QTensor(w.data.T.contiguous().T, w.scale, w.format, zero_point=w.zero_point)
    x.data[0], w.data.view(torch.uint8)[:2] = -128, torch.tensor([[0x77], [0xFF]])  # which overflow a narrow sum first
    with monkeypatch.context() as patch:
        processor.become_the_host(patch)
        patch.setattr(api._gemm, "_cache", PlanCache())
        patch.setattr(Launch, "__call__", lambda launch, *tensors: launches.append((launch, tensors)))
        fb.gemm(x, w, out=torch.full(shape, torch.nan))
        assembly = (program := emulated.Program(*launches[0])).assembly()
    assert case != "panel-4" or re.search(processor.instruction, assembly)
    if not processor.can_run:
        pytest.skip(f"it compiles; to run it needs {', '.join(processor.tools)} and a model of this processor")
    result = torch.frombuffer(bytearray(emulated.run(processor, program, assembly, tmp_path)), dtype=torch.float32)
    assert_product(result.view(shape), x, w)
