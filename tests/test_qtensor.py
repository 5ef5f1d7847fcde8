"""Formats and QTensors as values."""

import copy
import dataclasses
import io
import pickle
import random

import pytest
import safetensors.torch
import torch
from tensors import PRESETS, assert_same_bits, operand
from torch.utils import _pytree

import fewbits as fb
from fewbits import _reference


def values(q):
    return _reference.dequantize(fb.QTensor(q.data, q.scale, q.format))  # the constructor checks the parts


def test_formats_are_equal_when_they_mean_the_same():
    assert fb.Format("e4m3", (128,)) == fb.Format("e4m3", [1, 1, 128]) != fb.Format("e4m3", (128, 1))
    assert len({fb.Format("e4m3", (-1,)), fb.Format("e4m3", (1, -1)), fb.Format("e4m3", None)}) == 2
    assert str(fb.Format("e4m3", (128,))) == "fp8_1x128"
    odd = fb.Format("e5m2", (2, -1, 3))
    assert fb.QTensor.empty((4, 4, 4), str(odd)).format == odd == pickle.loads(pickle.dumps(odd))


@pytest.mark.parametrize(
    ("format", "grid"),
    [("fp8_tensor", ()), ("fp8_row", (2, 130, 1)), ("fp8_1x128", (2, 130, 5)), ("fp8_128x128", (2, 2, 5))],
)
def test_metadata(format, grid):
    q = fb.QTensor.empty((2, 130, 576), format)
    assert (q.shape, q.ndim, len(q), q.scale.shape, q.device) == ((2, 130, 576), 3, 2, grid, torch.device("cpu"))
    assert q.nbytes == 2 * 130 * 576 + 4 * q.scale.numel()
    assert repr(q) == f"QTensor(shape=(2, 130, 576), format={format}, device=cpu)"
    assert q.to("meta").scale.is_meta and q.to("meta").data.is_meta


def test_it_is_a_frozen_pytree():
    q = operand(4, 8, kind="fp8_row", device="cpu")
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.scale = q.scale * 2
    assert_same_bits(_pytree.tree_map(torch.clone, {"q": q})["q"], q)
    assert not isinstance(q, torch.Tensor)


@pytest.mark.parametrize("format", PRESETS)
def test_transposing_is_exact(format):
    q = operand(2, 130, 200, kind=format, device="cpu")
    assert torch.equal(values(q.mT), values(q).mT)
    assert_same_bits(q.mT.mT, q)


@pytest.mark.parametrize("format", [*PRESETS, "e5m2[2,-1,64]"])
def test_indexing_is_exact_or_names_a_boundary(format):
    q, choose = operand(5, 300, 260, kind=format, device="cpu"), random.Random(0).choice
    whole, exact = values(q), 0
    items = [0, -1, 3, slice(None), slice(2, 4), slice(128, 290), slice(130, None), slice(0, None, 2), slice(9, 9)]
    indexes = [tuple(choose([*items, None]) for _ in range(choose([1, 2, 3]))) for _ in range(150)]
    indexes += [(..., item) for item in [*items, [259, 0, -3], [], torch.arange(260) % 3 == 0, torch.tensor(5)]]
    indexes += [torch.tensor([4, 0, 0]), (slice(None), [299, 1]), (1, [299, 1], 7), (1, slice(None), [7, 200])]
    for index in indexes:
        try:
            part = q[index]
        except ValueError as error:
            assert "start at a multiple of" in str(error)
        else:
            assert torch.equal(values(part), whole[index]), index
            exact += 1
    assert exact > 100


def test_slices_on_block_boundaries_are_views_in_the_same_format():
    q = operand(3, 300, 256, kind="fp8_128x128", device="cpu")
    part = q[1, 128:, 128:]
    assert part.format == q.format and part.data.data_ptr() == q.data[1, 128:, 128:].data_ptr()
    with pytest.raises(ValueError, match="such as 128 or 256"):
        q[:, 130:]


@pytest.mark.parametrize(("format", "dim"), [("fp8_row", 0), ("fp8_1x128", 0), ("fp8_1x128", -1), ("fp8_128x128", 0)])
def test_cat_is_exact(format, dim):
    shapes = [(size, 200) if dim == 0 else (200, size) for size in (256, 0, 70, 0)]
    parts = [operand(*shape, kind=format, device="cpu") for shape in shapes]
    assert torch.equal(values(fb.QTensor.cat(parts, dim)), torch.cat([values(part) for part in parts], dim))


@pytest.mark.parametrize("format", [*PRESETS, "e5m2[3,-1]"])
def test_round_trips(format, tmp_path):
    q = operand(130, 200, kind=format, device="cpu")
    file = io.BytesIO()
    torch.save({"q": q, "format": q.format}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded["format"] == q.format and b"fewbits._" not in file.getvalue()
    safetensors.torch.save_file(q.state_dict("w.") | copy.deepcopy(q).mT.state_dict("t."), tmp_path / "q.safetensors")
    state = safetensors.torch.load_file(tmp_path / "q.safetensors")
    for twin in (
        loaded["q"],
        pickle.loads(pickle.dumps(q)),
        copy.deepcopy(q),
        fb.QTensor.from_state_dict(state, "w."),
        fb.QTensor.from_state_dict(state, "t.").mT,
    ):
        assert_same_bits(twin, q)
