"""Formats and QTensors as values."""

import copy
import dataclasses
import io
import pickle
import random

import numpy
import pytest
import safetensors.torch
import torch
from format_cases import assert_identical, every_format
from tensors import operand, varied
from torch.utils import _pytree

import fewbits as fb
from fewbits import _reference
from fewbits._formats import PRESETS

FORMATS = [
    *PRESETS,
    "uint4[128,1]:zero_point=True",
    "int4[tensor]",
    "int4[1,32]:scale=bf16:zero_point=True",
    "bits16[1,-1]:zero_point=True",
    "uint16[-1,1]:scale=f64:zero_point=True:arithmetic=executorch",
    "int32[tensor]:zero_point=True",
]


def values(q):
    """The constructor checks the parts."""
    parts = {"zero_point": q.zero_point, "global_scale": q.global_scale, "shape": q.shape}
    return _reference.dequantize(fb.QTensor(q.data, q.scale, q.format, **parts))


def experts(*shape, outer):
    """NVFP4 with global scales of the shape `outer`."""
    return _reference.quantize(varied(*shape, device="cpu"), "nvfp4", global_scale=torch.rand(outer) / 10 + 0.01)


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


def test_metadata_of_packed_data_and_further_parts():
    q = fb.QTensor.empty((3, 33), "nvfp4")
    assert (q.shape, q.data.shape, q.scale.shape, q.global_scale.shape) == ((3, 33), (3, 17), (3, 3), ())
    assert (q.nbytes, len(q[0]), q.zero_point) == (3 * 17 + 3 * 3 + 4, 33, None)
    assert q.to("meta").shape == q.shape and q.to("meta").global_scale.is_meta
    q = fb.QTensor.empty((3, 33), "bits16[1,-1]:zero_point=True").to("meta")
    assert (q.data.dtype, q.zero_point.dtype, q.zero_point.shape) == (torch.bits16, torch.int32, (3, 1))
    assert q.nbytes == 3 * (2 * 33 + 4 + 4) and q.zero_point.is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_methods_work_on_a_gpu(format):
    q = operand(128, 201, kind=format, device="cpu")
    for method in (lambda q: q.mT, lambda q: q[[3, 0]], lambda q: q[:, [5, 200]], lambda q: fb.QTensor.cat([q])):
        assert_identical(method(q.to("cuda")).to("cpu"), method(q))


@pytest.mark.parametrize("format", ["nvfp4", "uint4[1,32]:zero_point=True:range=0,14:min_scale=1e-05"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_dynamo_traces_the_values(format, dynamic):
    def function(q, x):
        rebuilt = fb.QTensor(
            q.data, q.scale, format, zero_point=q.zero_point, global_scale=q.global_scale, shape=q.shape
        )
        given = fb.Calibrated(fb.Format("uint8", (1, -1), zero_point=True, range=(0, 127)), scale=0.5, zero_point=3)
        return fb.QTensor.cat([rebuilt[1:, 32:], q[:2, 32:]]).to("cpu").mT, x * given.scale + q.shape[-1]

    torch.compiler.reset()
    q, x = operand(5, 71, kind=format, device="cpu"), torch.ones(3)
    actual, expected = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="eager")(q, x), function(q, x)
    assert_identical(actual[0], expected[0])
    assert torch.equal(actual[1], expected[1])


def test_a_formats_repr_is_the_shortest_call_that_makes_it():
    assert repr(PRESETS["mxfp4"]) == "Format('e2m1', (1, 32), scale='e8m0')"
    for format in every_format("fewbits"):
        assert eval(repr(format), {"Format": fb.Format}) == format


def test_numpy_does_not_take_it_for_a_sequence():
    with pytest.raises(TypeError, match="use dequantize"):
        numpy.asarray(fb.QTensor.empty((2, 3), "fp8_row"))


def test_it_is_a_frozen_pytree():
    q = operand(4, 8, kind="fp8_row", device="cpu")
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.scale = q.scale * 2
    assert_identical(_pytree.tree_map(torch.clone, {"q": q})["q"], q)
    assert not isinstance(q, torch.Tensor)


@pytest.mark.parametrize("shape", [(2, 130, 200), (33, 17), (0, 5)])
@pytest.mark.parametrize("format", FORMATS)
def test_transposing_is_exact(format, shape):
    q = operand(*shape, kind=format, device="cpu")
    assert torch.equal(values(q.mT), values(q).mT)
    assert_identical(q.mT.mT, q)


@pytest.mark.parametrize("format", [*FORMATS, "e5m2[2,-1,64]", (5, 1, 1), (1, 140, 9)], ids=str)
def test_indexing_is_exact_or_names_a_boundary(format):
    shape, choose = (5, 140, 133), random.Random(0).choice
    q = experts(*shape, outer=format) if isinstance(format, tuple) else operand(*shape, kind=format, device="cpu")
    whole, exact = values(q), 0
    items = [0, -1, 3, slice(None), slice(2, 4), slice(128, 290), slice(130, None), slice(0, None, 2), slice(9, 9)]
    indexes = [tuple(choose([*items, None]) for _ in range(choose([1, 2, 3]))) for _ in range(50)]
    indexes += [(..., item) for item in [*items, [131, 0, -3], [], torch.arange(133) % 3 == 0, torch.tensor(5)]]
    indexes += [(..., slice(16, 23)), (..., slice(-5, None)), (..., slice(1, 9)), (0, 0, 0, None)]
    indexes += [torch.tensor([4, 0, 0]), (slice(None), [139, 1]), (1, [139, 1], 7), (1, slice(None), [7, 130])]
    for index in indexes:
        try:
            part = q[index]
        except ValueError as error:
            assert "start at a multiple of" in str(error)
        except IndexError as error:
            assert whole[index].ndim == 0 and "must keep one" in str(error)
        else:
            assert torch.equal(values(part), whole[index]), index
            exact += 1
    assert exact > len(indexes) / 2


def test_slices_on_block_boundaries_are_views_in_the_same_format():
    q = operand(3, 300, 256, kind="fp8_128x128", device="cpu")
    part = q[1, 128:, 128:]
    assert part.format == q.format and part.data.data_ptr() == q.data[1, 128:, 128:].data_ptr()
    with pytest.raises(ValueError, match="such as 128 or 256"):
        q[:, 130:]


def test_what_copies_the_data_copies_the_scales():
    """Otherwise writing to the result would change the meaning of the original's data."""
    q = experts(2, 4, 32, outer=(2, 1, 1))
    for part in (q.mT, q[..., 3], q[:, [1, 0]]):
        for ours, theirs in zip(_pytree.tree_leaves(part), _pytree.tree_leaves(q), strict=True):
            assert ours.untyped_storage().data_ptr() != theirs.untyped_storage().data_ptr()


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_cat_and_transposing_keep_each_global_scale(dim):
    parts = [experts(2, 3, 32, outer=outer) for outer in [(), (2, 1, 1), (1, 3, 1)]]
    joined = fb.QTensor.cat(parts, dim)
    assert torch.equal(values(joined), torch.cat([values(part) for part in parts], dim))
    assert torch.equal(values(joined.mT), values(joined).mT)


@pytest.mark.parametrize(
    ("format", "dim"),
    [(format, 0) for format in FORMATS if "tensor" not in format and "[-1" not in format]
    + [(format, -1) for format in FORMATS if not any(whole in format for whole in ("tensor", "row", "-1]"))],
)
def test_cat_is_exact(format, dim):
    shapes = [(size, 201) if dim == 0 else (201, size) for size in (256, 0, 71, 0)]
    parts = [operand(*shape, kind=format, device="cpu") for shape in shapes]
    assert torch.equal(values(fb.QTensor.cat(parts, dim)), torch.cat([values(part) for part in parts], dim))


@pytest.mark.parametrize("format", [*FORMATS, "e5m2[3,-1]"])
def test_round_trips(format, tmp_path):
    q = operand(130, 201, kind=format, device="cpu")
    file = io.BytesIO()
    torch.save({"q": q, "format": q.format}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded["format"] == q.format and b"fewbits._" not in file.getvalue()
    safetensors.torch.save_file(q.state_dict("w.") | copy.deepcopy(q).mT.state_dict("t."), tmp_path / "q.safetensors")
    state = safetensors.torch.load_file(tmp_path / "q.safetensors")
    leaves, structure = _pytree.tree_flatten(q)
    for twin in (
        loaded["q"],
        pickle.loads(pickle.dumps(q)),
        copy.deepcopy(q),
        fb.QTensor.cat([q]),
        _pytree.tree_unflatten(leaves, _pytree.treespec_loads(_pytree.treespec_dumps(structure))),
        fb.QTensor.from_state_dict(state, "w."),
        fb.QTensor.from_state_dict(state, "t.").mT,
    ):
        assert_identical(twin, q)


@pytest.mark.parametrize(("last", "dtype"), [(-128, torch.int8), (200, torch.int32), (-129, torch.int32)])
def test_zero_points_of_4_bit_elements_take_a_byte_if_they_fit(reference, last, dtype):
    """0.1.0 saved any int32."""
    format, zero = "uint4[1,16]:zero_point=True", torch.tensor([[5], [last]], dtype=torch.int32)
    layer = fb.nn.Linear(usual := fb.quantize(torch.randn(2, 16), format))
    q = fb.QTensor(torch.zeros(2, 8, dtype=torch.uint8), torch.ones(2, 1), format, zero_point=zero)
    expected, own = -zero.float().expand(2, 16), fb.dequantize(usual)
    assert (usual.zero_point.dtype, q.zero_point.dtype) == (torch.int8, dtype)
    assert torch.equal(fb.dequantize(fb.QTensor.cat([usual, q])), torch.cat([own, expected]))
    first = {key: part.clone() for key, part in layer.state_dict().items()}
    for state, values in ((q.state_dict("weight.") | {"weight.zero_point": zero}, expected), (first, own)):
        layer.load_state_dict(state)
        assert torch.equal(layer.weight.clone(), values) and torch.equal(layer(torch.eye(16)).T, values)
