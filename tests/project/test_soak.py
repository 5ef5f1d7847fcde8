"""The soak passes, and notices what it is there to notice."""

import sys

import pytest
import soak
import soak_cases
import torch

import fewbits as fb

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_short_soak_passes(real_device):
    run = soak.Soak(real_device)
    assert run.run(3) == []
    assert len(run.steps) == len(soak_cases.OPERATIONS)


def test_a_wrong_element_is_noticed_and_can_be_replayed(monkeypatch):
    def wrong(*args, right=fb.softmax):
        result = right(*args)
        result[-1, -1] += 0.01
        return result

    monkeypatch.setattr(soak_cases, "OPERATIONS", [soak_cases.softmax])
    monkeypatch.setattr(fb, "softmax", wrong)
    run = soak.Soak("cpu")
    failure = run.run(0.05)[0]
    assert failure.startswith("softmax failed: --replay 0 ")
    with pytest.raises(AssertionError):
        run.step(*map(int, failure.split()[-2:]))


def test_a_leak_is_noticed(real_device, monkeypatch):
    kept = []

    def leaky(choose, vary, device):
        return lambda: kept.append(torch.ones(1 << 18, device=device)), lambda result: None

    monkeypatch.setattr(soak_cases, "OPERATIONS", [leaky])
    monkeypatch.setattr(soak, "HOST_ALLOWANCE", 4 << 20)
    run = soak.Soak(real_device)
    run.families.append(0)
    run.hold_steady(0.2)
    assert f"{'device' if real_device.type == 'cuda' else 'host'} memory grew" in " ".join(run.failures)
