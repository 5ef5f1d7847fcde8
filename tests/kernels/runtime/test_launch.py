"""The launcher that calls the driver itself keeps a launch's words and its tensor maps between calls."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from offline import TARGETS, compile_for
from planning import product_problem
from product_cases import BF16, FAMILIES, FP8
from tensors import assert_same_bits

import fewbits as fb
from fewbits._kernels.runtime.cuda_driver import MAPS_KEPT, parameters
from fewbits._ops.core.backends import plan_gemm_for

pytestmark = pytest.mark.triton


def given_and_declared(kinds, layout, pair, backend):
    launches = plan_gemm_for(product_problem(kinds, 16, layout, pair), TARGETS["sm90"], backend).launches
    for launch in launches:
        compiled = compile_for(TARGETS["sm90"], launch)
        given = [isinstance(each, tuple) for each in parameters(compiled, launch.arguments)]
        declared = re.findall(r"^\s*\.param (.*)_param_\d+(\[128\])?", compiled.asm["ptx"], re.MULTILINE)
        assert given == [bool(is_map) for _, is_map in declared]
    return len(launches)


@pytest.mark.always
@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("case", [(FP8, "dense", False), (BF16, "offs", True), (FAMILIES["nvfp4"], "dense", False)])
def test_the_parameters_are_those_that_the_kernel_declares(compiler, case, backend):
    assert compiler(given_and_declared, *case, backend) > 0


def small_integers(*shape):
    return torch.randint(-3, 4, shape, device="cuda", dtype=torch.bfloat16)


@pytest.mark.gpu
def test_more_addresses_than_maps_are_kept():
    x, w = small_integers(MAPS_KEPT + 100, 64), small_integers(16, 64)
    for _ in range(2):
        assert_same_bits(torch.cat([fb.gemm(row, w) for row in x.split(1)]), (x.float() @ w.float().T).bfloat16())


@pytest.mark.gpu
def test_one_address_in_several_shapes():
    memory, w = small_integers(64 * 256), small_integers(32, 256)
    for rows, depth in [(16, 256), (16, 64), (64, 256), (16, 256)]:
        x = memory[: rows * depth].view(rows, depth)
        assert_same_bits(fb.gemm(x, w[:, :depth], to=torch.float32), x.float() @ w[:, :depth].float().T)


@pytest.mark.gpu
def test_threads_share_a_plan():
    x, w = small_integers(4, 500, 8, 128), small_integers(4, 32, 128)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: torch.stack([fb.gemm(each, w[i]) for each in x[i]]), range(4)))
    assert_same_bits(torch.stack(results), (x.float() @ w.float().mT[:, None]).bfloat16())
