"""What a release promises: its names, arguments and flags, and the files that it wrote.

A line of `public.txt` may be added, or gain an optional argument. Run as a script, with tests/support on the path, this
file prints the present ones. The files in `stored/` were written by the release that they are named after, and are
never written again.
"""

import importlib
import inspect
import pkgutil
from collections import OrderedDict
from pathlib import Path

import pytest
import safetensors.torch
import torch
import typer
from tensors import assert_same_bits

import fewbits as fb
from fewbits._cli.commands import app
from fewbits._formats import ARITHMETICS, ELEMENTS, PRESETS, SCALES, canonical
from fewbits.nn._recipes import NAMED, TRAINING

HERE = Path(__file__).parent


def public_modules(package=fb):
    yield package
    for _, name, _ in pkgutil.iter_modules(package.__path__):
        if not name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{name}"))


def signature(function):
    """Without annotations, which print differently from one Python to the next."""
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([each for each in parameters if each.name != "self"]))


def members(kind):
    """Those that our classes define, and not what they inherit from other projects'."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("fewbits")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(kind, name, None)
        yield name + (signature(member) if inspect.isroutine(member) else "")


def surface():
    for module in public_modules():
        for name in getattr(module, "__all__", ()):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield path + (signature(value) if {"__init__", "__new__"} & vars(value).keys() else "")
                yield from (f"{path}.{member}" for member in members(value))
            elif callable(value):
                yield path + signature(value)
    group = typer.main.get_command(app)
    for name, command in {"": group, **group.commands}.items():
        flags = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
        yield " ".join(filter(None, ["$ fewbits", name, *flags]))
    for field, names in (("element", ELEMENTS), ("scale", SCALES), ("arithmetic", ARITHMETICS)):
        yield f"{field}: {' '.join(names)}"
    yield from (f"format {name}: {canonical(format)}" for name, format in PRESETS.items())
    yield from (f"recipe {name}: {weight} {activation}" for name, (weight, activation) in NAMED.items())
    yield f"recipes for training: {' '.join(TRAINING)}"


def test_names_arguments_and_flags_are_those_promised():
    assert list(surface()) == (HERE / "public.txt").read_text().splitlines()


def test_public_modules_show_nothing_else():
    modules = list(public_modules())
    for module in modules:
        shown = {
            name for name, value in vars(module).items() if name[0] != "_" and not any(value is m for m in modules)
        }
        assert shown <= set(getattr(module, "__all__", ())), module.__name__


def test_the_manual_lists_every_name():
    page = (HERE.parents[1] / "docs/interface.md").read_text()
    for module in public_modules():
        for name in getattr(module, "__all__", ()):
            assert inspect.ismodule(getattr(module, name)) or f"{name}`" in page, name


def layers():
    """Every kind of key that a state has. The values are those of the generator."""

    def weight(format, *shape):
        return fb.quantize(torch.randn(shape), format)

    affine = fb.Format("uint4", (1, 16), zero_point=True)
    inputs = fb.Calibrated(fb.Format("uint8", None, zero_point=True), scale=torch.rand(()), zero_point=torch.tensor(9))
    by_expert = fb.Calibrated("nvfp4", global_scale=torch.rand(2, 1, 1))
    delayed = fb.convert(torch.nn.Linear(4, 2), fb.Recipe(*["fp8_tensor"] * 3, history=2), trainable=True)
    delayed(torch.randn(3, 4)).sum().backward()
    return torch.nn.ModuleDict(
        {
            "blocks": fb.nn.Linear(weight("fp8_128x128", 2, 130), torch.randn(2), activation="fp8_1x128"),
            "affine": fb.nn.Linear(weight(affine, 3, 33), activation=inputs),
            "pair": fb.nn.Experts(
                (weight("nvfp4", 2, 4, 16), weight("nvfp4", 2, 4, 16)),
                weight("nvfp4", 2, 16, 4),
                input_format=by_expert,
                hidden_format=fb.Calibrated("nvfp4", global_scale=torch.rand(())),
            ),
            "fused": fb.nn.Experts(
                weight("mxfp4", 2, 8, 4),
                weight("mxfp4", 2, 4, 4),
                gate_up_bias=torch.randn(2, 8),
                down_bias=torch.randn(2, 4),
            ),
            "delayed": delayed,
        }
    )


def weights_of(model):
    found = [model.blocks.weight, model.affine.weight, *model.pair.gate_up, model.pair.down]
    return torch.cat([fb.dequantize(each).flatten() for each in (*found, model.fused.gate_up, model.fused.down)])


@pytest.mark.parametrize("assign", [False, True])
def test_a_stored_state_loads_and_is_written_alike(assign):
    stored, model = safetensors.torch.load_file(HERE / "stored/layers-0.1.0.safetensors"), layers()
    values = stored.pop("values")
    model.load_state_dict(stored, assign=assign)
    assert_same_bits(weights_of(model), values)
    state = model.state_dict()
    assert state.keys() == stored.keys()
    narrow = stored["affine.weight.zero_point"].to(torch.int8)  # it was int32
    for key, tensor in (stored | {"affine.weight.zero_point": narrow}).items():
        assert_same_bits(state[key], tensor)


def with_a_tower():
    """0.1.0 converted its tower, and left the layer whose weight the attention reads."""
    parts = {"vision_tower": torch.nn.Linear(16, 16), "text": torch.nn.TransformerEncoderLayer(16, 2, 16)}
    return torch.nn.Sequential(OrderedDict(parts)).eval()


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("trainable", [False, True])
@torch.no_grad()
def test_a_stored_state_has_the_layers_that_its_release_converted(trainable, assign):
    stored = torch.load(HERE / "stored/towers-0.1.0.pt")["trainable" if trainable else "frozen"]
    recipe = fb.Recipe(*["fp8_tensor"] * 3, history=2) if trainable else "nvfp4_weights"
    with torch.device("meta" if assign else "cpu"):
        model = fb.convert(with_a_tower(), recipe, trainable=trainable)
    model.load_state_dict(stored["state"], assign=assign)
    state = model.state_dict()
    assert state.keys() - stored["state"].keys() <= {"text.self_attn.out_proj.amax_history"}
    for key, tensor in stored["state"].items():
        assert_same_bits(state[key], tensor)
    torch.testing.assert_close(model(stored["x"]), stored["y"])


def test_stored_qtensors_keep_their_values():
    """Each was saved as it is and as its `state_dict`, beside its values."""
    stored = torch.load(HERE / "stored/qtensors-0.1.0.pt")
    assert PRESETS.keys() < stored["tensors"].keys()
    for name, (q, state, values) in stored["tensors"].items():
        assert str(q.format) == name
        assert_same_bits(fb.QTensor.from_state_dict(state), q)
        assert_same_bits(fb.dequantize(q), values)
    assert stored["format"] == fb.Format("int8", (2, 1, -1), range=(-127, 127), min_scale=0.25)
    given = stored["calibrated"]
    assert (str(given.format), given.scale, given.global_scale.item()) == ("nvfp4", 2.0, 0.5)


if __name__ == "__main__":
    print(*surface(), sep="\n")
