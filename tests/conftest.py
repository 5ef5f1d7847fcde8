"""One suite for every backend. Without a GPU the portable kernels run in Triton's interpreter."""

import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor

import numpy
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
os.environ["FEWBITS_CACHE_DIR"] = os.path.abspath(f"{__file__}/../../build/test-kernels")  # and not the user's own
os.environ["FEWBITS_TRANSFORMERS"] = "0"  # transformers' own reader is the oracle of what we write

pytest.register_assert_rewrite("digests")
import digests  # noqa: E402

import fewbits as fb  # noqa: E402

pytest_plugins = ["sampling", "digests", "older_gpus"]

FIRST_SEED = int(os.environ.get("FEWBITS_TEST_SEED", "0"))
IS_HOPPER = HAS_GPU and torch.version.hip is None and torch.cuda.get_device_capability()[0] == 9
BACKENDS = [
    "cpu",
    pytest.param("portable", marks=[pytest.mark.triton] + [pytest.mark.gpu] * HAS_GPU),
    pytest.param("hopper", marks=pytest.mark.hopper),
]


@pytest.fixture(params=BACKENDS)
def device(request):
    """Runs the test once on each backend, and gives the device for its tensors."""
    with fb.options(backend=request.param):
        yield torch.device("cuda", 0) if HAS_GPU and request.param != "cpu" else torch.device("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def real_device(request):
    """Each device with its default backend, for tests too heavy for the interpreter."""
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def reference():
    """For wide sweeps, where a kernel for each case would take too long to compile."""
    with fb.options(backend="reference"):
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """The interpreter patches `triton.language` anew at each call of a helper, which is much of its time.

    Once for each module in a launch has the same effect.
    """
    if HAS_GPU:
        return
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.InterpretedFunction.run, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        with numpy.errstate(all="ignore"):
            return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_once, launch_afresh


@pytest.fixture(scope="session", autouse=True)
def typed_comparisons():
    """The interpreter gives a comparison the type of its operands, and so broadcasts that of two scalars as floats."""
    if HAS_GPU:
        return
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    binary = InterpreterBuilder.binary_op

    def typed(*args):
        result = binary(*args)
        return TensorHandle(result.data, int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = typed


@pytest.fixture(scope="session", autouse=True)
def broadcast_stores():
    """The interpreter's store wants a writable array of addresses, and NumPy's broadcasts are read-only."""
    if HAS_GPU:
        return
    from triton.runtime.interpreter import InterpreterBuilder

    store = InterpreterBuilder.create_masked_store
    InterpreterBuilder.create_masked_store = lambda builder, places, *args: store(builder, places.clone(), *args)


@pytest.fixture(scope="session")
def compiling_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(int).result()
    with pool:
        yield pool


@pytest.fixture
def compiler(compiling_process, request):
    """Calls a function in a process where Triton compiles, and may be told that it has another GPU."""

    def call(function, *args):
        result, kernels = compiling_process.submit(digests.noting, function, *args).result()
        digests.check(request, kernels)
        return result

    return call


def seed(value):
    torch.manual_seed(value)
    random.seed(value)


@pytest.fixture(autouse=True)
def seeded():
    seed(FIRST_SEED)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Runs a test again on further seeds, in the process that has already compiled its kernels."""
    result = yield
    for repeat in range(1, int(os.environ.get("FEWBITS_TEST_REPEATS", "1"))):
        seed(FIRST_SEED + repeat)
        item.runtest()
    return result


def pytest_addoption(parser):
    parser.addoption("--record-plans", action="store_true", help="write the benchmarks' plans again")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and (not IS_HOPPER or item.config.getoption("as_target")):
        pytest.skip("needs a Hopper GPU")
