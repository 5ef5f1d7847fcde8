"""The check of dependent launch finds each planted fault at its line, and passes correct kernels."""

import inspect
import re
import runpy
import subprocess
import sys

import pdl_planted as planted
import pytest
import torch
import triton
from offline import TARGETS, AbsentDriver

from fewbits._kernels.gluon import TensorDescriptor, gl
from fewbits._kernels.runtime.pdl_check import pdl_faults
from fewbits.testing import check_pdl

pytestmark = pytest.mark.triton


def compiled(kernel, last=7, target="sm90"):
    triton.runtime.driver.set_active(AbsentDriver(TARGETS[target]))
    x = y = torch.empty(16, 32)
    if kernel is planted.early_copies:
        y = TensorDescriptor.from_tensor(x, [8, 32], gl.NVMMASharedLayout(128, 32, rank=2))
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True  # cached PTX may name the files of another checkout
        return kernel.warmup(x, y, last, grid=(1,))


def marked_faults(function):
    lines, first = inspect.getsourcelines(function.fn)
    marks = [(re.search(r"# fault: (\S+)", line), first + i) for i, line in enumerate(lines)]
    return {(mark[1], planted.__file__, number) for mark, number in marks if mark}


def found_and_marked(names):
    functions = [getattr(planted, name) for name in names.split()]
    found = {fault[:3] for fault in pdl_faults(compiled(functions[0]).asm["ptx"])}
    return found, set().union(*map(marked_faults, functions))


@pytest.mark.parametrize(
    "name", ["correct", "waits_on_both_sides", "asserts_first", "waits_in_a_call", "worker_exits_freely"]
)
def test_correct_kernels_pass(compiler, name):
    assert compiler(found_and_marked, name) == (set(), set())


@pytest.mark.parametrize(
    "kernel_and_helpers",
    [
        "early_accesses",
        "early_return",
        "waits_on_one_side",
        "waits_in_a_loop",
        "guarded_wait",
        "non_coherent",
        "makes_a_descriptor",
        "faulty_helpers inlined_helper called_helper",
        "early_copies",
        "worker_does_not_wait hasty_partition",
        "default_partition_leaves leaving_partition",
    ],
)
def test_planted_faults_are_reported_at_their_lines(compiler, kernel_and_helpers):
    found, marked = compiler(found_and_marked, kernel_and_helpers)
    assert marked and found == marked


def check_every_kind_of_argument():
    kernel = planted.optional_wait
    with pytest.raises(ValueError, match="optional_wait, which is not compiled yet"):
        check_pdl(kernel)
    good = compiled(kernel, True)
    tuned = triton.heuristics({})(kernel)
    for argument in (good, good.asm["ptx"], kernel, tuned):
        check_pdl(argument)
    bad = compiled(kernel, False)
    ((_, file, line),) = marked_faults(kernel)
    for argument in (bad, bad.asm["ptx"], kernel, tuned):
        with pytest.raises(AssertionError, match=rf"{re.escape(file)}:{line}: a store .*\n +tl\.store\(y, 1\.0\)"):
            check_pdl(argument)
    with pytest.raises(ValueError, match="NVIDIA"):
        check_pdl(compiled(planted.portable, target="gfx1201"))


def test_check_pdl_takes_a_kernel_its_function_or_its_text(compiler):
    compiler(check_every_kind_of_argument)


def report_on_a_copy(kernel_file, helpers_file, cache):
    """Triton's cache ignores file names, so each copy gets the kernel that was compiled from the first."""
    triton.runtime.driver.set_active(AbsentDriver(TARGETS["sm90"]))
    kernel = runpy.run_path(str(kernel_file), {"copy": runpy.run_path(str(helpers_file))["copy"]})["kernel"]
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(cache)
        binary = kernel.warmup(torch.float32, grid=(1,))
    with pytest.raises(AssertionError) as caught:
        check_pdl(kernel)
    return binary.asm["ptx"], re.findall(r"^  (\S.*):(\d+): .*\n +(.*)", str(caught.value), re.MULTILINE)


@pytest.mark.parametrize("name", ["plain", "à côté \\101"])
def test_a_kernel_from_the_cache_is_reported_where_it_is_now(compiler, tmp_path, name):
    header = "import triton\nimport triton.language as tl\n@triton.jit\n"
    texts = set()
    # The original, a renamed copy of the project, and a copy of the kernel alone that uses the original's helper.
    for own, helper in [("a/one.py", "a/lib"), ("b/two.py", "b/lib"), ("one.py", "a/lib")]:
        kernel, helpers = tmp_path / name / own, tmp_path / name / helper / "helpers.py"
        helpers.parent.mkdir(parents=True, exist_ok=True)
        helpers.write_text(f"{header}def copy(x):\n    tl.store(x, 2.0)\n")
        kernel.write_text(
            f"{header}def kernel(x):\n    tl.store(x + 1, 1.0)\n    copy(x)\n    tl.extra.cuda.gdc_wait()\n"
        )
        ptx, report = compiler(report_on_a_copy, kernel, helpers, tmp_path / "cache")
        assert set(report) == {(str(kernel), "5", "tl.store(x + 1, 1.0)"), (str(helpers), "5", "tl.store(x, 2.0)")}
        texts.add(ptx)
    assert len(texts) == 1


def test_check_pdl_refuses_what_it_cannot_check():
    with pytest.raises(TypeError, match="kernel is a function"):
        check_pdl(compiled)
    with pytest.raises(ValueError, match="must be PTX"):
        check_pdl("kernel.ptx")
    if triton.knobs.runtime.interpret:
        with pytest.raises(ValueError, match="interpreter"):
            check_pdl(planted.correct)


def test_importing_the_check_does_not_load_triton():
    subprocess.run(
        [sys.executable, "-c", "import sys, fewbits.testing; assert 'triton' not in sys.modules"], check=True
    )


WAIT, STORE = "griddepcontrol.wait;", "st.global.b32 [%rd1], 0;"
DISPATCH = "mov.u32 %r1, %tid.x; shr.u32 %r2, %r1, 5; shfl.sync.idx.b32 %r3, %r2, 0, 31, -1; setp.lt.u32 %p, %r3, 4;"


def rules(body, before=""):
    return sorted(fault.rule for fault in pdl_faults(f"{before}\n.visible .entry k()\n{{\n{body}\n}}"))


@pytest.mark.parametrize(
    ("instruction", "rule"),
    [
        ("ld.volatile.global.b32 %r, [%rd]", "load"),
        ("@!%p ld.acquire.gpu.v2.b32 {%r1,\n %r2}, [%rd]", "load"),
        ("wmma.load.a.sync.aligned.row.m16n16k16.f16 {%r}, [%rd]", "load"),
        ("prefetch.tensormap [%rd]", "load"),
        ("st.b32 [%rd], 0", "store"),
        ("red.relaxed.gpu.add.u32 [%rd], 1", "atomic"),
        ("multimem.red.global.add.u32 [%rd], 1", "atomic"),
        ("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%rd], [%r], 16", "copy"),
        ("tensormap.replace.tile.rank.b1024.b32 [%rd], 1", "tensormap"),
        ("@%p griddepcontrol.launch_dependents", "release"),
        ("@%p ret", "exit"),
        ("@%p exit", "exit"),
        ("teleport.b32 %r", "unknown"),
        ("@%p bra nowhere", "unknown"),
        ("ld.shared::cluster.b32 %r, [%r]", None),
        ("st.local.b32 [%rd], 0", None),
        ("atom.shared.add.u32 %r, [%r], 1", None),
        ("cp.async.bulk.wait_group.read 0", None),
        ("tensormap.replace.tile.rank.shared::cta.b1024.b32 [%r], 1", None),
        ("@%p trap", None),
    ],
)
def test_an_instruction_is_a_fault_only_before_the_wait(instruction, rule):
    assert rules(f"{instruction}; {WAIT}") == ([rule] if rule else [])
    assert rules(f"{WAIT} {instruction};") == []


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("", ["exit"]),
        (f"// {WAIT}\n /* {WAIT}\n */ ret;", ["exit"]),
        (f'.pragma "{WAIT} //"; {STORE} {WAIT}', ["store"]),
        (f".loc 1 2 3 {STORE} {WAIT}", ["store"]),
        (f"{WAIT} ldu.global.f32 %f, [%rd];", ["non-coherent"]),
        (f"{WAIT} ld.global.L1::no_allocate .nc.f32 %f, [%rd];", ["non-coherent"]),
        (f"{WAIT} tex.1d.v4.f32.s32 {{%f}}, [t, {{%r}}];", ["non-coherent"]),
        (f"{WAIT} call (%r), %rd, (%r), prototype;", ["unknown"]),
        (f"{WAIT}\n#include <more>\n", ["unknown"]),
        (f"{WAIT} {{", ["unknown"]),
        (f"a: a: {WAIT}", ["unknown"]),
        (f"@%p bra fine; trap; {STORE} fine: {WAIT}", []),
        (f"@%p trap; {STORE} {WAIT}", ["store"]),
        # The order of the text is not the order of execution.
        (f"bra first; second: {STORE} ret; first: {WAIT} bra second;", []),
        (f"bra first; second: {WAIT} ret; first: {STORE} bra second;", ["store"]),
        # A label means the one in the nearest braces.
        (f"{{ @%p bra skip; skip: }} {WAIT} {{ @%p bra skip; skip: }} {STORE}", []),
        (f"{{ skip: }} {{ @%p bra skip; {WAIT} skip: }} {STORE} {WAIT}", ["store"]),
        (f"{{ @%p bra out; }} {WAIT} out: {STORE} {WAIT}", ["store"]),
        (f"t: .branchtargets a, b; brx.idx %r, t; {STORE} a: {WAIT} b: {WAIT}", []),
        (f"t: .branchtargets a, b; brx.idx %r, t; a: {WAIT} b: {STORE} {WAIT}", ["store"]),
        (f"t: .branchtargets a; @%p brx.idx %r, t; {STORE} a: {WAIT}", ["store"]),
        (f"t: .branchtargets a, missing; brx.idx %r, t; a: {WAIT}", ["unknown"]),
        # Only warps that are known not to be the first may leave without a wait.
        (f"{DISPATCH} @!%p bra end; {WAIT} end: ret;", []),
        (f"{DISPATCH} @%p bra end; {WAIT} end: ret;", ["exit"]),
        (f"{DISPATCH} @!%p bra end; {WAIT} end: {STORE}", ["store"]),
        (f"{DISPATCH} not.pred %p, %p; @!%p bra end; {WAIT} end: ret;", ["exit"]),
        (f"{DISPATCH} elect.sync %r|%p, -1; @!%p bra end; {WAIT} end: ret;", ["exit"]),
        (f"{DISPATCH.replace('%tid', '%ctaid')} @!%p bra end; {WAIT} end: ret;", ["exit"]),
        (f"{DISPATCH} again: @!%p bra end; not.pred %p, %p; bra again; end: ret;", ["exit"]),
    ],
)
def test_every_path_is_followed(body, expected):
    assert rules(body) == expected


@pytest.mark.parametrize(
    ("callee", "call", "expected"),
    [
        (f"{{ {WAIT} ret; }}", "call f;", []),
        (f"{{ {WAIT} ret; }}", "@%p call f;", ["store"]),
        (f"{{ @%p ret; {WAIT} ret; }}", "call.uni (%r), f, (%r);", ["store"]),
        (f"{{ @%p exit; {WAIT} ret; }}", "call f;", ["exit"]),
        (f"{{ @%p call f; {WAIT} ret; }}", "call f;", []),
        ("{ ld.global.nc.b32 %r, [%rd]; }", f"{WAIT} call f;", ["non-coherent"]),
        (";", f"{WAIT} call f;", ["unknown"]),
    ],
)
def test_calls_are_followed(callee, call, expected):
    assert rules(f"{call} {STORE} {WAIT}", f".func (.param .b32 result) f(.param .b32 a) {callee}") == expected


def test_every_kernel_in_a_module_is_checked():
    assert rules(WAIT, ".entry other() { ret; }") == ["exit"]
    assert [fault.rule for fault in pdl_faults(".entry declared();")] == ["unknown"]


def test_without_line_information_a_fault_names_its_line_of_ptx():
    (fault,) = pdl_faults(f".entry k()\n{{ /* two\nlines */\n{STORE}\n{WAIT} }}")
    assert str(fault) == "<ptx>:4: a store to global memory can come before the wait (st.global.b32)"


PARAMETERS = "ld.param.b64 %w, [k_param_0]; ld.param.b64 %x, [k_param_1]; ld.param.b64 %n, [k_param_2];"


@pytest.mark.parametrize(
    ("early", "expected"),
    [
        ("add.s64 %a, %w, %n; ld.global.b32 %r, [%a+4];", []),
        ("ld.global.b32 %i, [%w]; mad.wide.s32 %a, %i, 4, %w; cp.async.cg.shared.global [%s], [%a], 16;", []),
        ("ld.global.b32 %r, [%x];", ["load"]),
        ("ld.global.b32 %r, [%n];", ["load"]),
        ("selp.b64 %a, %w, %x, %p; ld.global.b32 %r, [%a];", ["load"]),
        ("mov.b64 %a, %w; LOOP: ld.global.b32 %r, [%a]; mov.b64 %a, %x; @%p bra LOOP;", ["load"]),
        ("mov.b64 {%l, %h}, %x; mov.b64 %b, {%l, %h}; selp.b64 %a, %w, %b, %p; ld.global.b32 %r, [%a];", ["load"]),
        ("ld.global.b64 %b, [%w]; selp.b64 %a, %w, %b, %p; ld.global.b32 %r, [%a];", ["load"]),
        ("cp.async.cg.shared.global [%w], [%x], 16;", ["copy"]),
        ("cp.async.bulk.global.shared::cta.bulk_group [%x], [%w], 16;", ["copy"]),
        ("st.global.b32 [%w], %r;", ["store"]),
        ("atom.global.add.u32 %r, [%w], 1;", ["atomic"]),
    ],
)
def test_only_reads_through_steady_pointers_may_come_early(early, expected):
    ptx = f".visible .entry k()\n{{\n{PARAMETERS}\n{early}\ngriddepcontrol.wait;\nret;\n}}"
    assert [fault.rule for fault in pdl_faults(ptx, frozenset([0]), frozenset([1]))] == expected
