"""CPU kernels are kept on disk, and nothing stale, damaged or foreign is ever loaded."""

import errno
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
from cpu_check import run_python

import fewbits as fb
from fewbits import _source
from fewbits._ir import Instruction
from fewbits._kernels.cpu import moe
from fewbits._kernels.cpu.elementwise.tiling import Level
from fewbits._kernels.cpu.jit import compile, host

pytestmark = pytest.mark.skipif(os.name != "posix", reason="there is no cache")

CALLS = """
import hashlib, torch, fewbits as fb
from fewbits._kernels.cpu.jit import compile

built, build = [], compile._compile
compile._compile = lambda *args: built.append(args) or build(*args)
torch.manual_seed(0)
x = torch.randn(1, 2, 20, 128)
w = fb.quantize(x[0, 0], "mxfp4")
results = [fb.gemm(x[0, 1, :1], w), fb.gemm(x[0, 1], w), fb.attention(x, x, x), fb.softmax(x, -1)]
print(len(built), hashlib.sha256(b"".join(each.numpy().tobytes() for each in results)).hexdigest())
"""
DOUBLED = "\n_Plain.widen = lambda self, codes: codes.view(self.element) * 2\n"
SUM = "print(fewbits.reduce(torch.ones(3), 'sum', 0).item())"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / f"cpu-{os.geteuid()}"


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(Path(fb.__file__).parent, tmp_path / "copy" / "fewbits")


def builds(*constants, emit=moe._sort):
    """Whether the cache had to build. Either way it must give what was built for this description."""
    built, code = [], repr((emit.__name__, constants)).encode() * 100
    assert compile.cached(lambda *_: built.append(1) or code, emit, *constants) == code
    return bool(built)


def test_a_second_process_builds_nothing_and_gets_the_same_bits(folder):
    (built, bits), second = run_python("-c", CALLS).split(), run_python("-c", CALLS).split()
    assert int(built) == len(list(folder.iterdir())) > 0
    assert second == ["0", bits]


def test_every_description_has_its_own_file():
    steps = [(Instruction("constant", "f32", (), value.hex()),) for value in (0.0, -0.0)]
    constants = [0, 1, True, 1.0, "1", None, (1,), ((1,),), Level.CALL, Level.SEGMENT, *steps]
    assert all(map(builds, constants)) and builds(0, emit=moe._scatter) and builds(0, 0)
    assert not any(map(builds, constants))
    with pytest.raises(TypeError):
        builds(object())


@pytest.mark.parametrize(
    ("module", "name"),
    [(host, "NAME"), (host, "FEATURES"), (host, "TRIPLE"), (compile, "_TOOLS"), (_source, "IMPORTED")],
)
def test_another_processor_compiler_or_source_builds_again(module, name, monkeypatch):
    assert builds() and not builds()
    monkeypatch.setattr(module, name, "another")
    assert builds()


def test_code_that_the_digest_does_not_cover_is_not_kept(folder):
    assert builds(emit=builds) and builds(emit=builds)
    closure = compile.Value.__add__
    assert builds(emit=closure) and builds(emit=closure) and not folder.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, _: b"",
        lambda own, _: own[:-1],
        lambda own, _: own + b"\0",
        lambda own, _: own[:99] + bytes([own[99] ^ 1]) + own[100:],
        lambda _, other: other,
    ],
    ids=["empty", "short", "long", "bit", "another kernel"],
)
def test_a_damaged_file_is_replaced(damage, folder):
    builds(1)
    (own,) = folder.iterdir()
    builds(2)
    (other,) = set(folder.iterdir()) - {own}
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert builds(1) and not builds(1)


def test_only_what_is_private_to_the_user_is_used(folder, monkeypatch):
    builds()
    (file,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)
    file.chmod(0o666)
    assert builds() and not builds()
    folder.chmod(0o777)
    assert builds(1) and builds(1)
    folder.chmod(0o700)
    another = os.geteuid() + 1
    folder.rename(folder.with_name(f"cpu-{another}"))
    monkeypatch.setattr(os, "geteuid", lambda: another)
    assert builds() and builds()


def test_a_disk_that_cannot_be_written_only_costs_compiling(folder, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    builds(1)
    monkeypatch.setattr(os, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    assert not builds(1) and builds(2) and builds(2) and len(list(folder.iterdir())) == 1
    monkeypatch.setenv("FEWBITS_CACHE_DIR", os.devnull)
    assert builds(1)


@pytest.mark.parametrize(("xdg", "expected"), [("{}/xdg", "xdg"), ("", "home/.cache"), ("relative", "home/.cache")])
def test_the_default_folder(xdg, expected, tmp_path, monkeypatch):
    monkeypatch.delenv("FEWBITS_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", xdg.format(tmp_path))
    builds()
    assert [file.parents[1] for file in tmp_path.rglob("*.kernel")] == [tmp_path / expected / "fewbits"]


def test_the_files_that_were_used_longest_ago_are_evicted(folder, monkeypatch):
    monkeypatch.setattr(compile, "MOST_FILES", 8)
    for number in range(8):
        builds(number)
    for file in folder.iterdir():
        os.utime(file, (1, 1))
    (folder / "notes").touch()
    assert not builds(0) and builds(8) and not builds(0)
    assert len(list(folder.glob("*.kernel"))) == 7 and (folder / "notes").exists()


def test_writers_readers_and_eviction_may_race(folder, monkeypatch):
    monkeypatch.setattr(compile, "MOST_FILES", 4)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(builds, [number // 3 % 7 for number in range(600)])) == {True, False}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_compilation_can_compile():
    inside, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)  # which runs before the hook that waits for the compilation
    thread = threading.Thread(target=compile.deferred(lambda _: inside.set() or forking.wait(60)))
    thread.start()
    assert inside.wait(60)
    child = get_context("fork").Process(target=compile.deferred(lambda _: None), daemon=True)
    child.start()
    child.join(60)
    thread.join()
    assert child.exitcode == 0


def test_an_upgrade_even_under_a_running_program_gives_no_version_another_s_code(package):
    def total(first=""):
        paths = os.pathsep.join([str(package.parent), *sys.path])
        return float(run_python("-c", f"import torch, fewbits\n{first}\n{SUM}", PYTHONPATH=paths))

    codecs = package / "_kernels/cpu/jit/codecs.py"
    original = codecs.read_text()
    assert total(f"open({str(codecs)!r}, 'a').write({DOUBLED!r})") == 6
    assert total() == 6
    codecs.write_text(original)
    assert total() == 3


def test_the_digest_leaves_out_only_the_callers(package, monkeypatch):
    def changes_it(folder):
        before = _source.digest()
        (folder / "new.py").touch()
        return _source.digest() != before

    monkeypatch.setattr(_source, "__file__", str(package / "_source.py"))
    folders = [init.parent for init in package.glob("*/__init__.py")]
    ignored = {folder.name for folder in folders if not changes_it(folder)}
    assert ignored == {"_checkpoints", "_cli", "integrations", "parallel"}
    # Through these, code would reach torch.compile's cache without being in its key.
    inner = [init.parent for name in ignored for init in (package / name).rglob("__init__.py")]
    assert [folder.name for folder in inner if changes_it(folder)] == ["_vllm"]
    texts = [path.read_text() for folder in inner if folder.name != "_vllm" for path in folder.glob("*.py")]
    assert not any(word in text for text in texts for word in ("__torch_dispatch__", "torch.library", "allow_in_graph"))
    monkeypatch.setattr(_source, "__file__", str(package / "archive.zip" / "_source.py"))
    assert _source.digest() == ""
