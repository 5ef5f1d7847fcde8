"""What the benchmarks check before they time a contender."""

import pytest
import torch

import fewbits as fb
from benchmarks import dense, layers


@pytest.fixture
def sets(reference):
    return [
        (
            fb.quantize(torch.randn(300, 256), "fp8_1x128"),
            fb.quantize(torch.randn(128, 256), "fp8_128x128"),
            torch.empty(300, 128, dtype=torch.bfloat16),
        )
    ]


@pytest.mark.parametrize("suite", [dense, layers])
def test_a_contender_may_allocate_its_result(suite, sets):
    assert len(suite.checked(lambda x, w, out: fb.gemm(x, w), sets)) == len(sets)


@pytest.mark.parametrize("suite", [dense, layers])
@pytest.mark.parametrize("run", [lambda x, w, out: out, lambda x, w, out: 2 * fb.gemm(x, w)], ids=["idle", "wrong"])
def test_a_faulty_contender_is_refused(suite, run, sets):
    with pytest.raises(AssertionError):
        suite.checked(run, sets)
