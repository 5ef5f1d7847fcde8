"""The documentation says what is true: its examples run, and its tables are those of the stored results."""

import re
import runpy
import shlex
from pathlib import Path

import offline
import older_gpus
import planning
import pytest
import torch
import torch.distributed as dist
import triton
import typer
from layer_cases import RECIPES
from torch.distributed.device_mesh import init_device_mesh

import fewbits as fb
from fewbits._cli.commands import app
from fewbits._kernels.hopper.gemm import plan as hopper
from fewbits._kernels.hopper.gemm.operands import dequant_dtype
from fewbits._kernels.portable.gemm import plan as portable
from fewbits.nn._recipes import NAMED

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), ROOT / "CHANGELOG.md")}


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    """A folder for each name on the hub."""
    import transformers
    from written_cases import with_tokenizer

    plain, quantized = with_tokenizer(tmp_path_factory.mktemp("plain"), 128), tmp_path_factory.mktemp("quantized")
    fb.convert(transformers.AutoModelForCausalLM.from_pretrained(plain), "fp8_row").save_pretrained(quantized)
    return {"HuggingFaceTB/SmolLM2-135M-Instruct": plain, "Qwen/Qwen3-8B": plain, "Qwen/Qwen3-8B-FP8": quantized}


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield {"mesh": init_device_mesh("cpu", (1,))}
    dist.destroy_process_group()


BROUGHT = {"distributed.md": "one_rank"}  # what a page says that its reader has


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_examples_run_one_after_another(page, request, tmp_path, monkeypatch):
    names = request.getfixturevalue(BROUGHT[page]) if page in BROUGHT else {}
    monkeypatch.chdir(tmp_path)
    for code in blocks(page):
        for package in re.findall(r"^(?:import|from) (peft|transformers|torchao|executorch[\w.]*)", code, re.MULTILINE):
            pytest.importorskip(package)
        for model in re.findall(r'"([\w-]+/[\w.-]+)"', code):
            code = code.replace(model, str(request.getfixturevalue("tiny_models")[model]))
        if "@triton.jit" not in code:  # which the next test compiles
            exec(compile(code, page, "exec"), names)


def fault_in(path):
    triton.runtime.driver.set_active(offline.AbsentDriver(offline.TARGETS["sm90"]))
    with pytest.raises(AssertionError) as caught:
        runpy.run_path(path, {"fb": fb, "torch": torch})
    return f"AssertionError: {caught.value}\n"


@pytest.mark.triton
def test_the_unsafe_kernel_is_reported_as_shown(compiler, tmp_path):
    (path := tmp_path / "double.py").write_text(blocks("pdl.md")[1])
    assert compiler(fault_in, str(path)).replace(f"{tmp_path}/", "") in PAGES["pdl.md"].read_text()


def test_the_commands_parse():
    group = typer.main.get_command(app)
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fewbits ")]
    assert {name for name, *_ in commands} == set(group.commands)
    for name, *arguments in commands:
        group.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)], file
    index = PAGES["architecture.md" if PAGES[page].parent.name == "internals" else "README.md"]
    assert index == PAGES[page] or f"({PAGES[page].relative_to(index.parent)})" in index.read_text()


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_are_named_exist(page):
    files = [
        f"/{path.relative_to(ROOT)}"
        for top in ("src", "tests", "benchmarks", "examples")
        for path in (ROOT / top).rglob("*")
    ]
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", PAGES[page].read_text()):
        assert any(f"/{name}" in f"{each}/" for each in (*files, "/src/", "/tests/")), name


def test_the_tables_are_current():
    from benchmarks import report

    assert report.rewritten(report.PAGE.read_text()) == report.PAGE.read_text()


def table(page, first_heading):
    """Its rows by their first cells, each with its cells by their headings."""
    text = re.search(rf"^\| {first_heading} \|.*\n(\|.*\n)+", (ROOT / page).read_text(), re.MULTILINE)[0]
    headings, _, *rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return {row[0].split("`")[0]: dict(zip(headings, row, strict=True)) for row in rows}


def test_every_recipe_is_described_and_measured():
    rows = table("docs/models.md", "Name").items()
    described = {name: (row["Weights"], row["Activations"].replace("not quantized", "") or None) for name, row in rows}
    assert described == NAMED == RECIPES
    assert list(table("docs/models.md", "Recipe"))[1:] == list(NAMED)


FAMILIES = {
    "16-bit": [(torch.bfloat16,) * 2, (torch.float16,) * 2],
    "FP8": [NAMED[recipe][::-1] for recipe in ("fp8", "fp8_row", "fp8_tensor")],
    **{family: [NAMED[family.lower()]] for family in ("int8", "MXFP8", "MXFP4", "NVFP4")},
    "Weights alone": [(torch.bfloat16, weight) for weight, activation in NAMED.values() if activation is None],
}


def is_native(x, w, target):
    if not target.is_hopper:
        return portable.instruction(x, w, target).native
    problem = planning.gemm_problem(256, 1024, 1024, x, w)
    assert hopper.unsupported_reason(problem, target) is None
    return dequant_dtype(problem) is None


def test_the_support_table_is_what_the_plans_do():
    rows = table("docs/hardware.md", "Target")
    assert list(rows) == [*offline.TARGETS, "CPU"]
    tested = {name: row["Tested"] for name, row in rows.items() if row["Tested"] != "Compiled only"}
    assert tested == dict.fromkeys(older_gpus.OLDER, "PTX run") | dict.fromkeys(["sm90", "CPU"], "Run")
    for name, target in offline.TARGETS.items():
        for family, pairings in FAMILIES.items():
            found = {"native" if is_native(x, w, target) else "emulated" for x, w in pairings}
            assert found == {rows[name][family]}, (name, family)
