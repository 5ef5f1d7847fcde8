"""A pytest plugin that runs a sample of the slow cases: another for each commit, and one of every test function."""

import hashlib
import subprocess
from collections import defaultdict

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--compile-one-in", type=int, default=1, help="of the tests that only compile Triton kernels")
    parser.addoption("--interpret-one-in", type=int, default=1, help="of the tests that run Triton's interpreter")
    parser.addoption("--others-one-in", type=int, default=1, help="of all other tests")
    parser.addoption("--sample", help="any text, which picks the sample. By default it comes from the commit")
    parser.addoption("--part", type=int, nargs=2, default=(0, 1), metavar=("I", "N"), help="run part I of N, from 0")


def pytest_configure(config):
    part, parts = config.getoption("part")
    if not 0 <= part < parts:
        raise pytest.UsageError(f"--part I N needs 0 <= I < N, but got {part} and {parts}")
    if config.option.sample is None and is_sampled(config):
        # The commit's tree, which a rebase or a new message leaves as it is. An archive of the source has none.
        tree = subprocess.run(["git", "rev-parse", "HEAD^{tree}"], cwd=config.rootpath, capture_output=True, text=True)
        config.option.sample = "0" if tree.returncode else tree.stdout[:12]


def is_sampled(config):
    return any(config.getoption(f"{kind}_one_in") > 1 for kind in ("compile", "interpret", "others"))


def pytest_terminal_summary(terminalreporter, config):
    if is_sampled(config):
        terminalreporter.write_line(f"To run this sample again, set PYTEST_ADDOPTS=--sample={config.option.sample}")


def _lot(item, sample):
    return int.from_bytes(hashlib.sha256(f"{sample} {item.nodeid}".encode()).digest()[:8])


def _kind(item):
    if "compiler" in item.fixturenames:
        return "compile"
    return "interpret" if item.get_closest_marker("triton") and not torch.cuda.is_available() else "others"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A case that this machine would skip, for want of a GPU, does not stand for its function."""
    sample, functions, kept = config.option.sample, defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("always") or _lot(item, sample) % config.getoption(f"{_kind(item)}_one_in") == 0:
            kept.add(item)
        if torch.cuda.is_available() or not (item.get_closest_marker("gpu") or item.get_closest_marker("hopper")):
            functions[item.function, _kind(item)].append(item)
    kept |= {min(cases, key=lambda item: _lot(item, sample)) for cases in functions.values() if kept.isdisjoint(cases)}
    part, parts = config.getoption("part")
    items[:] = [item for item in items if item in kept and _lot(item, "") % parts == part]
