"""Chains of launches, and what threads do when they lack cores."""

import math
import os
import threading
import time
from types import SimpleNamespace

import pytest
import torch

import fewbits as fb
from fewbits._kernels.cpu.jit import launch, threads
from fewbits._kernels.cpu.jit.chain import Chain, scratch_size


@pytest.fixture(autouse=True)
def eight_processors(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    for name, value in (("_pool", threads._new_pool()), ("_quota", math.inf), ("_avoided_until", 0), ("_repaid_at", 0)):
        monkeypatch.setattr(threads, name, value)
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("way", ["openmp", "pool"])
def test_each_launch_of_a_chain_sees_all_of_the_one_before(way, monkeypatch):
    """With more threads than cores, some are descheduled inside a kernel, and some come after it has ended."""
    monkeypatch.setattr(threads, "AVOIDED", 0)
    if way == "pool":
        monkeypatch.setattr(threads, "_openmp", None)
    start, calls = torch.randn(509, 509), []  # used nowhere else: a plan remembers the processor count
    a, b = start.clone(), torch.empty_like(start)
    monkeypatch.setattr(launch.listener, "hear", lambda call, tensors: calls.append((call, tensors)))
    for _ in range(20):
        fb.dequantize(fb.fuse(lambda x: -x, a.T), out=b)
        fb.dequantize(fb.fuse(lambda x: -x, b), out=a)
    torch.set_num_threads(6)
    scratch = torch.empty(scratch_size([call for call, _ in calls], 6), dtype=torch.uint8)
    jobs = [(call, [each.data_ptr() for each in tensors]) for call, tensors in calls]
    assert min(call.most_workers for call, _ in calls) > 1
    chain = Chain(jobs, scratch.data_ptr(), 6)
    for _ in range(5):
        chain(None)
        assert torch.equal(a, start) and torch.equal(b, -start)


def test_a_launch_that_asks_for_no_scratch_memory_is_given_none(monkeypatch):
    x, scratch, calls = torch.randn(3, 64), torch.zeros(1 << 16, dtype=torch.uint8), []
    monkeypatch.setattr(launch.listener, "hear", lambda call, tensors: calls.append((call, tensors)))
    q = fb.quantize(x, "int8_row")
    ((call, tensors),) = calls
    Chain([(call, [each.data_ptr() for each in tensors])], scratch.data_ptr(), 1)(None)
    assert not scratch.any() and torch.equal(q.scale[:, 0], x.abs().amax(1) / 127)


def ways_taken(monkeypatch, calls):
    """Of calls on two workers, from how many seconds each one's team keeps it waiting."""
    taken, finished = [], []

    def openmp(*_):
        taken.append("openmp")
        finished.append(time.monotonic_ns())
        time.sleep(calls[len(taken) - 1])

    monkeypatch.setattr(threads, "_openmp", openmp)
    for number in range(len(calls)):
        threads.run_on(2, SimpleNamespace(address=0, ctypes=lambda _: None), None, None, finished.pop)
        taken += ["pool"] * (len(taken) == number)
    return taken


def test_a_team_that_stalls_is_avoided_for_a_while(monkeypatch):
    monkeypatch.setattr(threads, "STALL", 40_000_000)
    monkeypatch.setattr(threads, "AVOIDED", 10**12)
    monkeypatch.setattr(threads, "EXCESS", 0)
    assert ways_taken(monkeypatch, [0.05, 0, 0]) == ["openmp", "pool", "pool"]
    monkeypatch.setattr(threads, "_avoided_until", time.monotonic_ns())
    assert ways_taken(monkeypatch, [0]) == ["openmp"]


@pytest.mark.parametrize(("every", "is_avoided"), [(40, False), (5, True)])
def test_stalls_count_by_their_share_of_the_time(every, is_avoided):
    for start in range(1000, 2000, every):
        threads._note_stall(start * 10**6, (start + 4) * 10**6)
    assert (threads._avoided_until > 0) == is_avoided


@pytest.mark.skipif(not launch._CLOCK, reason="needs Linux's clock")
def test_a_launch_tells_when_its_first_thread_ended(monkeypatch):
    ends = []

    def run_on(workers, function, argument, memory, finished):
        function.ctypes(argument)
        ends.append(finished())

    monkeypatch.setattr(threads, "run_on", run_on)
    torch.set_num_threads(2)
    start = time.monotonic_ns()
    fb.dequantize(fb.fuse(lambda x: -x, torch.ones(511, 509)))
    assert start <= ends[-1] <= time.monotonic_ns()


def test_no_more_threads_run_than_a_quota_allows_and_none_spins(monkeypatch):
    torch.set_num_threads(6)
    monkeypatch.setattr(threads, "_quota", 2.5)
    assert threads.available() == 3 and ways_taken(monkeypatch, [0]) == ["pool"]
    torch.set_num_threads(2)
    assert threads.available() == 2 and ways_taken(monkeypatch, [0]) == ["openmp"]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "400000 100000\n"}, 2),
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            0.5,
        ),
        ("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_quota_is_read_from_either_version_of_control_groups(tmp_path, membership, files, cores):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.quota(tmp_path / "membership", tmp_path) == cores


def test_an_interrupted_call_ends_only_once_the_pool_has(monkeypatch):
    """The next call may write the same memory, as the next `generate` does."""
    started, ended = threading.Event(), []

    def work(_):
        if threading.current_thread() is threading.main_thread():
            assert started.wait(60)
            raise KeyboardInterrupt
        started.set()
        time.sleep(0.1)
        ended.append(True)

    monkeypatch.setattr(threads, "_openmp", None)
    with pytest.raises(KeyboardInterrupt):
        threads.run_on(2, SimpleNamespace(ctypes=work), None, None, int)
    assert ended


def test_kernels_run_after_the_pool_has_shut_down(monkeypatch):
    """As it does when the main thread ends, though a server's other threads go on."""
    monkeypatch.setattr(threads, "_openmp", None)
    threads._pool.shutdown()
    torch.set_num_threads(2)
    x = torch.randn(507, 509)
    assert torch.equal(fb.dequantize(fb.fuse(lambda x: -x, x)), -x)
