"""A pytest plugin that holds each Hopper kernel to the machine code that last passed its tests on a GPU.

Gluon has no interpreter, so nothing else here can tell that such a kernel computes the wrong thing. Every kernel that a
test compiles is looked up in `digests.txt`, where Triton is the release that the file names.
"""

import hashlib
import re
import struct
from pathlib import Path

import pytest
import torch
import triton

FOLDER = Path(__file__).parents[1] / "kernels" / "hopper"
RECORDED, NOT_YET_RUN = FOLDER / "digests.txt", FOLDER / "not_yet_run.txt"
TRITON = "3.6.0"
# The tests whose passing on a GPU is recorded. Any other reaches a Hopper kernel only through these operations.
_OF_KERNELS = re.compile(r"kernels/|ops/test_\w*(gemm|epilogues|moe|attention|nf4|batch_invariance|large|sweep)")
_OF_ATTENTION = re.compile(r"(prefill_attention|paged_decode|latent_attention)_kernel")  # which can be recorded apart
_ELSEWHERE = re.compile(r"portable|gfx\w+|sm(?!90)\d+")  # a parameter that names another backend or target
_compiled = []  # in the process that compiles


def note(kernel, compiled):
    """Called for each kernel that is compiled without a GPU."""
    in_gluon = kernel.fn.__module__.startswith(("fewbits._kernels.hopper", "fewbits._kernels.mma_sync"))
    is_hoppers = in_gluon and compiled.metadata.target.arch == 90
    _compiled.append((compiled.name, str(compiled.metadata.target.arch), digest(compiled), is_hoppers))


def noting(function, *args):
    """The result of a call, and the kernels that it compiled."""
    _compiled.clear()
    return function(*args), list(_compiled)


def digest(compiled):
    """Of the instructions alone, so that moving or renaming source changes nothing."""
    code = b"".join(_executable_sections(compiled.kernel))
    return hashlib.sha256(code + f"{compiled.metadata.shared} {compiled.metadata.num_warps}".encode()).hexdigest()[:16]


def _executable_sections(elf):
    (start,), (size, count) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HH", elf, 0x3A)
    for number in range(count):
        flags, _, offset, length = struct.unpack_from("<4Q", elf, start + number * size + 8)
        if flags & 4:
            yield elf[offset : offset + length]


def _lines(path):
    return [words for line in path.read_text().splitlines() if (words := line.partition("#")[0].split())]


def check(request, kernels):
    request.node.user_properties.extend(("kernel", kernel) for kernel in kernels)
    if triton.__version__ != TRITON or request.config.getoption("record_digests"):
        return
    known, excused = {digest for _, digest in _lines(RECORDED)}, {name for (name,) in _lines(NOT_YET_RUN)}
    for name, _, digest, is_hoppers in kernels:
        if is_hoppers and digest not in known and name not in excused:
            pytest.fail(
                f"the machine code of {name} ({digest}) has not passed its tests on a GPU. Run `make digests` on a "
                f"Hopper, and until then list {name} in {NOT_YET_RUN.name}",
                pytrace=False,
            )


def pytest_addoption(parser):
    parser.addoption("--record-digests", choices=("all", "attention"), help="test them on a Hopper, and record a pass")
    parser.addoption("--list-digests", type=Path, metavar="FILE", help="of every kernel compiled, for any target")


def pytest_configure(config):
    config.pluginmanager.register(_Recorder(config))
    if not config.getoption("record_digests"):
        return
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9 or triton.__version__ != TRITON:
        raise pytest.UsageError(f"--record-digests needs a Hopper GPU and Triton {TRITON}")
    chosen = config.args_source == pytest.Config.ArgsSource.ARGS or config.option.keyword or config.option.markexpr
    left_out = config.option.deselect or config.option.ignore or config.option.lf or config.option.collectonly
    sampled = config.option.part[1] * config.option.compile_one_in * config.option.others_one_in > 1
    if chosen or left_out or sampled or config.option.as_target:
        raise pytest.UsageError("--record-digests chooses the tests itself")


def pytest_ignore_collect(collection_path, config):
    if (which := config.getoption("record_digests")) and collection_path.name.startswith("test_"):
        name = collection_path.relative_to(FOLDER.parents[1]).as_posix()
        return not (_OF_KERNELS.match(name) and (which == "all" or which in name)) or None
    return None


def pytest_collection_modifyitems(config, items):
    def is_needed(item):
        marks = {mark.name for mark in item.iter_markers()}
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(each, str) and _ELSEWHERE.fullmatch(each) for each in parameters):
            return False
        return ("compiler" in item.fixturenames or marks & {"gpu", "hopper"}) and not marks & {"alone", "hub"}

    if config.getoption("record_digests"):
        items[:] = filter(is_needed, items)


class _Recorder:
    def __init__(self, config):
        self.config, self.kernels = config, set()

    def pytest_runtest_logreport(self, report):
        self.kernels.update(tuple(value) for name, value in report.user_properties if name == "kernel")

    def pytest_sessionfinish(self, exitstatus):
        if hasattr(self.config, "workerinput"):
            return
        if path := self.config.getoption("list_digests"):
            path.write_text("".join(f"{arch} {digest} {name}\n" for name, arch, digest, _ in sorted(self.kernels)))
        if self.config.getoption("record_digests") and exitstatus == pytest.ExitCode.OK:
            self._record(self.config.getoption("record_digests") == "all")

    def _record(self, is_whole):
        def is_kept(name):
            return not is_whole and not _OF_ATTENTION.fullmatch(name)

        passed = [[name, digest] for name, _, digest, is_hoppers in self.kernels if is_hoppers and not is_kept(name)]
        lines = sorted(passed + [line for line in _lines(RECORDED) if is_kept(line[0])])
        heading = f"# Written by `make digests`, which passed on an {torch.cuda.get_device_name()}, Triton {TRITON}\n"
        RECORDED.write_text(heading + "".join(f"{name} {digest}\n" for name, digest in lines))
        heading = NOT_YET_RUN.read_text().splitlines(keepends=True)[0]
        NOT_YET_RUN.write_text(heading + "".join(f"{name}\n" for (name,) in _lines(NOT_YET_RUN) if is_kept(name)))
