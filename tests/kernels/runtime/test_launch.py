"""The launcher that calls the driver itself keeps a launch's words and its tensor maps between calls."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
from offline import TARGETS, compile_for
from planning import afresh, gemm_problem, product_problem
from product_cases import BF16, FAMILIES, FP8
from tensors import assert_same_bits

import fewbits as fb
from fewbits import _compat
from fewbits._kernels.runtime.cuda_driver import MAPS_KEPT, parameters
from fewbits._ops.core.backends import backend_for, plan_on

pytestmark = pytest.mark.triton


def given_and_declared(kinds, layout, pair, backend):
    launches = plan_on(product_problem(kinds, 16, layout, pair), TARGETS["sm90"], backend).launches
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


def calls_of_both_launchers():
    """What Triton's `run` is given by our launcher, by the one for an unknown Triton, and by Triton itself."""
    (launch,) = plan_on(product_problem(BF16, 16), TARGETS["sm89"], "portable").launches
    compiled, run, arguments = compile_for(TARGETS["sm89"], launch), mock.Mock(), list(range(len(launch.arguments)))
    with mock.patch.object(type(compiled), "_init_handles"), mock.patch.multiple(compiled, _run=run, function=77):
        for is_known in (True, False):
            with mock.patch.object(_compat, "is_known_triton", return_value=is_known):
                _compat.triton_launcher(compiled, 5)(9, arguments)
        compiled[5, 1, 1](*arguments, stream=9)
    hooks = slice(6, 9)  # and their metadata
    assert run.call_args_list[0].args[hooks] == (None,) * 3
    return [(call.args[: hooks.start], call.args[hooks.stop :], call.kwargs) for call in run.call_args_list]


@pytest.mark.always
def test_tritons_launcher_is_called_as_triton_calls_it(compiler):
    ours, for_unknown, theirs = compiler(calls_of_both_launchers)
    assert ours == for_unknown == theirs


def refusal():
    (launch,) = plan_on(product_problem(BF16, 16), TARGETS["sm89"], "portable").launches
    compiled = compile_for(TARGETS["sm89"], launch)
    launch.check(compiled, replace(TARGETS["sm89"], shared_memory=compiled.metadata.shared))
    with pytest.raises(NotImplementedError) as caught:
        launch.check(compiled, replace(TARGETS["sm89"], shared_memory=16_384))
    return str(caught.value)


def test_a_kernel_that_does_not_fit_is_refused(compiler):
    assert re.search(r"gemm_kernel, needs [\d,]+ bytes of shared memory, and this GPU has 16,384", compiler(refusal))


def refusal_of_long_runs():
    (launch,) = plan_on(gemm_problem(2, 32, 96, torch.bfloat16, "int8[1,16]"), TARGETS["sm89"], "portable").launches
    compiled = copy.copy(compile_for(TARGETS["sm89"], launch))
    compiled.asm = {"ttgir": compiled.asm["ttgir"].replace("kWidth = 4", "kWidth = 8")}
    with pytest.raises(NotImplementedError, match=r"whose products Triton .* gets wrong"):
        launch.check(compiled, TARGETS["sm89"])


def test_a_kernel_that_would_count_terms_twice_is_refused(compiler):
    compiler(refusal_of_long_runs)


@pytest.fixture
def unknown_triton(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.2.0")
    _compat.is_known_triton.cache_clear()
    with pytest.warns(RuntimeWarning, match=r"this is 4\.2\.0.*portable kernels") as said, afresh():
        yield
    _compat.is_known_triton.cache_clear()
    assert len(said) == 1


@pytest.mark.always
def test_an_unknown_triton_gets_the_portable_kernels_and_one_warning(unknown_triton, monkeypatch):
    monkeypatch.setattr("fewbits._kernels.runtime.target.target_of", lambda device: TARGETS["sm90"])
    assert [backend_for(torch.device("cuda", 0)) for _ in range(2)] == ["portable"] * 2
    with pytest.raises(ValueError, match="must be one of portable"):
        backend_for(torch.device("cuda", 0), "hopper")


@pytest.mark.gpu
def test_an_unknown_triton_launches_by_itself(unknown_triton, monkeypatch):
    monkeypatch.delattr("fewbits._kernels.runtime.launch.DirectLauncher")
    x, w = small_integers(20, 128), small_integers(32, 128)
    assert_same_bits(
        fb.gemm(x, w, epilogue=fb.fuse(lambda acc: acc * 0.5), to=torch.float32), x.float() @ w.float().T / 2
    )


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
