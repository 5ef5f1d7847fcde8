"""Bad arguments raise before any launch, and the message names the argument and what it must be."""

import itertools
import re

import pytest
import torch
from torch.utils import _pytree

import fewbits as fb

X = torch.ones(4, 256)
QX, QW = fb.QTensor.empty((4, 256), "fp8_1x128"), fb.QTensor.empty((200, 256), "fp8_128x128")
BUFFER = torch.ones(8, 256)
AFFINE = fb.Format("uint8", (1, -1), zero_point=True)
QA, Q4 = fb.QTensor.empty((4, 256), AFFINE), fb.QTensor.empty((4, 255), "nvfp4")


def format_of(element, **fields):
    return lambda: fb.Format(element, None, **fields)


CASES = [
    (ValueError, "element is 'e4m4'; it must be one of e4m3", lambda: fb.Format("e4m4", None)),
    (ValueError, "each size must be positive", lambda: fb.Format("e4m3", (0, 128))),
    (TypeError, "block is 128; it must be a tuple", lambda: fb.Format("e4m3", 128)),
    (ValueError, "scale is 'f64'", lambda: fb.Format("e4m3", None, scale="f64")),
    (ValueError, "the last size must be even", lambda: fb.Format("int4", (1, 3))),
    (ValueError, "arithmetic is 'te'; it must be one of fewbits", format_of("e4m3", arithmetic="te")),
    (ValueError, "arithmetic 'hifi' needs integer elements", format_of("e4m3", arithmetic="hifi")),
    (ValueError, "needs FP8 or FP4 elements", format_of("int8", arithmetic="transformer_engine")),
    (ValueError, "scale is 'e4m3'; for e4m3 .* f32, pow2, e8m0", format_of("e4m3", scale="e4m3")),
    (ValueError, "zero_point is True; that needs an integer element", format_of("e4m3", zero_point=True)),
    (TypeError, "zero_point is 128; it must be True, False or 'midpoint'", format_of("uint8", zero_point=128)),
    (TypeError, "range is 127; it must be a pair", format_of("int8", range=127)),
    (ValueError, "lie within -128 to 127", format_of("int8", range=(0, 255))),
    (ValueError, "it must hold 0", format_of("int8", range=(1, 9))),
    (ValueError, "range is .*; that needs an integer element", format_of("e4m3", range=(-240, 240))),
    (ValueError, "which use the whole type", format_of("int8", range=(-127, 127), arithmetic="cadence")),
    (ValueError, "scale_rounding is 'down'; that needs scale 'pow2'", format_of("e4m3", scale_rounding="down")),
    (ValueError, "amax_floor is -1; it must be 0, or", format_of("e4m3", amax_floor=-1)),
    (ValueError, "amax_floor is 0.1; that needs", format_of("int8", zero_point=True, amax_floor=0.1)),
    (ValueError, "min_scale is 0.1; that needs", format_of("e4m3", scale="e8m0", min_scale=0.1)),
    (ValueError, "divide_global is True; that needs scale 'e4m3'", format_of("e2m1", divide_global=True)),
    (ValueError, "format is 'int8.1.:sacle=f32'", lambda: fb.quantize(X, "int8[1]:sacle=f32")),
    (ValueError, "scale is inf; it must be positive", lambda: fb.Calibrated("int8_row", scale=float("inf"))),
    (TypeError, "scale is a list; it must be a number or a tensor", lambda: fb.Calibrated("int8_row", scale=[1.0])),
    (ValueError, "scale is 3; for mxfp8 it must be a power of two", lambda: fb.Calibrated("mxfp8", scale=3)),
    (ValueError, "that e4m3 holds exactly", lambda: fb.Calibrated("nvfp4", scale=17, global_scale=1)),
    (ValueError, "global_scale is 0; it must be positive", lambda: fb.Calibrated("nvfp4", global_scale=0)),
    (ValueError, "zero_point is 256; .* 0 to 255", lambda: fb.quantize(X, AFFINE, scale=1, zero_point=256)),
    (TypeError, "zero_point is a float; it must be an integer", lambda: fb.Calibrated(AFFINE, scale=1, zero_point=1.5)),
    (TypeError, "zero_point has dtype torch.float32", lambda: fb.Calibrated(AFFINE, scale=1, zero_point=X[:, 0])),
    (TypeError, "scale has dtype torch.uint8", lambda: fb.Calibrated("mxfp8", scale=Q4.data)),
    (ValueError, "scale is given without zero_point", lambda: fb.quantize(X, AFFINE, scale=1)),
    (ValueError, "zero_point is given without scale", lambda: fb.quantize(X, AFFINE, zero_point=1)),
    (ValueError, "scale is given without global_scale", lambda: fb.quantize(X, "nvfp4", scale=1)),
    (ValueError, "zero_point is given, but int8_row has", lambda: fb.quantize(X, "int8_row", scale=1, zero_point=0)),
    (ValueError, "global_scale is given, but mxfp4 has none", lambda: fb.quantize(X, "mxfp4", global_scale=1)),
    (ValueError, r"global_scale has shape \(16,\)", lambda: fb.quantize(X, "nvfp4", global_scale=X[0, :16])),
    (ValueError, "the tensor has no axes", lambda: fb.quantize(X[0, 0], "int4[tensor]")),
    (ValueError, "without zero_point", lambda: fb.QTensor(QA.data, QA.scale, AFFINE)),
    (ValueError, "without global_scale", lambda: fb.QTensor(Q4.data, Q4.scale, "nvfp4")),
    (ValueError, r"scale has shape \(4, 1\).* needs \(4, 2\)", lambda: fb.QTensor(QX.data, QA.scale, QX.format)),
    (ValueError, "cuts across the bytes .* such as 16:24", lambda: Q4[:, 16:23]),
    (IndexError, "a 4-bit QTensor must keep one", lambda: Q4[0, 0]),
    (ValueError, "ends inside a byte", lambda: fb.QTensor.cat([fb.QTensor.empty((2, 3), "int4[-1,1]")] * 2, 1)),
    (ValueError, "format is 'fp8'; it must be .* fp8_1x128", lambda: fb.quantize(X, "fp8")),
    (TypeError, "format is a NoneType", lambda: fb.quantize(X)),
    (TypeError, "x is a list", lambda: fb.quantize([1.0], "fp8_row")),
    (TypeError, "dtype of x is torch.float64", lambda: fb.quantize(X.double(), "fp8_row")),
    (TypeError, "dtype of x is torch.int64", lambda: fb.quantize(X.long(), "fp8_row")),
    (TypeError, "x is a sparse", lambda: fb.quantize(X.to_sparse(), "fp8_row")),
    (ValueError, "1 axes, too few for the blocks of fp8_128x128", lambda: fb.quantize(X[0], "fp8_128x128")),
    (ValueError, "scale is 0; it must be positive", lambda: fb.quantize(X, "fp8_row", scale=0)),
    (ValueError, "scale is -1.0", lambda: fb.quantize(X, "fp8_row", scale=-1.0)),
    (ValueError, "scale is nan", lambda: fb.quantize(X, "fp8_row", scale=float("nan"))),
    (ValueError, r"scale has shape \(2, 4\).* needs \(4, 2\)", lambda: fb.quantize(X, "fp8_1x128", scale=QX.scale.T)),
    (ValueError, "scale is on meta", lambda: fb.quantize(X, "fp8_1x128", scale=QX.scale.to("meta"))),
    (ValueError, "out is fp8_1x128; it must be fp8_row", lambda: fb.quantize(X, "fp8_row", out=QX)),
    (ValueError, r"out has shape \(4, 256\)", lambda: fb.quantize(BUFFER, out=QX)),
    (TypeError, "out is a Tensor; it must be a QTensor", lambda: fb.quantize(X, "fp8_row", out=X)),
    (ValueError, "out.scale overlaps x", lambda: fb.quantize(X, out=fb.QTensor(QX.data, X[:, :2], QX.format))),
    (TypeError, "q is a Tensor; it must be a QTensor", lambda: fb.dequantize(X)),
    (TypeError, "dtype is torch.int8", lambda: fb.dequantize(QX, torch.int8)),
    (
        ValueError,
        "out has dtype torch.float32; it must have torch.float16",
        lambda: fb.dequantize(QX, torch.half, out=X),
    ),
    (ValueError, "overlaps itself", lambda: fb.dequantize(QX, out=X[0].expand(4, 256))),
    (
        TypeError,
        "data has dtype torch.float8_e4m3fnuz",
        lambda: fb.QTensor(X.to(torch.float8_e4m3fnuz), QX.scale, QX.format),
    ),
    (TypeError, "scale has dtype torch.float64", lambda: fb.QTensor(QX.data, QX.scale.double(), QX.format)),
    (ValueError, "scale is on meta", lambda: fb.QTensor(QX.data, QX.scale.to("meta"), QX.format)),
    (ValueError, r"it must have shape \(4, 128\)", lambda: fb.QTensor(QX.data, QX.scale, QX.format, shape=(4, 128))),
    (ValueError, "shape is", lambda: fb.QTensor.empty((-1, 4), "fp8_row")),
    (TypeError, "use dequantize", lambda: QX.to(torch.float16)),
    (ValueError, "mT needs at least 2 axes", lambda: QX[0].mT),
    (IndexError, "too many", lambda: QX[0, 0, 0]),
    (IndexError, "out of range", lambda: QX[4]),
    (TypeError, "the index holds 1.5", lambda: QX[1.5]),
    (ValueError, "multiple of 128, such as 128 or 256", lambda: fb.QTensor.cat([QW, QW])),
    (ValueError, r"tensors\[1\] is fp8_128x128", lambda: fb.QTensor.cat([QX, QW])),
    (ValueError, "spans all of axis 0", lambda: fb.QTensor.cat([fb.QTensor.empty((4, 4), "fp8_tensor")] * 2)),
    (ValueError, "state has no 'w.scale'", lambda: fb.QTensor.from_state_dict({"w.data": X, "w.format": X}, "w.")),
    (ValueError, r"x has shape \(4, 128\); its last axis must be 256", lambda: fb.gemm(QX[:, :128], QW)),
    (ValueError, "last two axes must broadcast", lambda: fb.gemm(X.expand(2, 4, 256), X.expand(3, 4, 256))),
    (ValueError, r"w has shape \(256,\); it must be a matrix", lambda: fb.gemm(QX, QW[0], out=QA)),
    (TypeError, r"dtype of w\[0\] is torch.float8_e4m3fn", lambda: fb.gemm(QX, (QW.data, QW.scale))),
    (TypeError, "dtype of w is torch.float8_e4m3fn", lambda: fb.gemm(QX, QW.data)),
    (TypeError, "neither operand is quantized", lambda: fb.gemm(X, X.half())),
    (ValueError, "w.data is on meta; it must be on cpu", lambda: fb.gemm(QX, QW.to("meta"))),
    (ValueError, r"bias has shape \(256,\); it must have shape \(200,\)", lambda: fb.gemm(QX, QW, bias=X[0])),
    (TypeError, "to is torch.int32", lambda: fb.gemm(QX, QW, to=torch.int32)),
    (ValueError, r"out has shape \(4, 256\)", lambda: fb.gemm(QX, QW, out=X)),
    (ValueError, "out overlaps x", lambda: fb.gemm(BUFFER[:4], QW, out=BUFFER[3:7, :200])),
    (ValueError, "must have 8 bits or fewer", lambda: fb.gemm(QX, fb.QTensor.empty((8, 256), "int16[1,-1]"))),
    (ValueError, "along K do not nest", lambda: fb.gemm(QX, fb.QTensor.empty((8, 256), "int8[1,48]"))),
    (ValueError, "must have 8 bits", lambda: fb.nn.Linear(fb.QTensor.empty((8, 256), "int16[1,-1]"))),
    (ValueError, "activation is mxfp4 and weight is", lambda: fb.Recipe("int8[1,48]", "mxfp4")),
    (ValueError, "blocks of 1 along K", lambda: fb.gemm(QX, fb.QTensor.empty((256, 8), "fp8_1x128").mT)),
    (ValueError, "backend is 'cuda'; it must be one of hopper", lambda: fb.options(backend="cuda")),
    (ValueError, "processors is 0", lambda: fb.options(processors=0)),
    (TypeError, "it must be one of fewbits.", lambda: fb.explain(torch.mm, X, X)),
]


@pytest.mark.parametrize(("error", "message", "call"), CASES, ids=[case[1] for case in CASES])
def test_bad_arguments(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_overlap_is_checked_on_every_call():
    fb.gemm(BUFFER[:4], QW, out=BUFFER.clone()[3:7, :200])
    with pytest.raises(ValueError, match="out overlaps x"):
        fb.gemm(BUFFER[:4], QW, out=BUFFER[3:7, :200])


@pytest.mark.parametrize(
    ("format", "index", "name"),
    [
        ("fp8_tensor", slice(2), "scale"),
        ("fp8_row", (0, slice(128)), "scale"),
        ("fp8_128x128", slice(2), "scale"),
        ("fp8_1x128", (slice(None), slice(200)), "scale"),
        ("nvfp4", 1, "global_scale"),
    ],
)
def test_out_may_not_change_a_scale_that_serves_other_elements(format, index, name):
    whole = fb.quantize(X, format)
    view = whole[index]
    for out in (view, view[...], view.to("cpu")):
        with pytest.raises(ValueError, match=f"out is a view whose {name} also serves"):
            fb.quantize(X[index] * 100, out=out)
    fb.quantize(X[index] / 2, out=view, **{name: getattr(view, name)})
    expected = X.clone()
    expected[index] /= 2
    torch.testing.assert_close(fb.dequantize(whole), expected)


def test_out_may_be_a_view_of_whole_blocks():
    whole, expected = fb.quantize(torch.ones(130, 300), "fp8_128x128"), torch.ones(130, 300)
    fb.quantize(expected[128:, 128:].fill_(100), out=whole[128:, 128:])
    torch.testing.assert_close(fb.dequantize(whole), expected)


def test_parts_that_a_pytree_map_has_changed_are_refused():
    q = _pytree.tree_map(torch.squeeze, fb.quantize(X, "fp8_row"))
    for call in (fb.dequantize, lambda q: fb.gemm(q, QW)):
        with pytest.raises(ValueError, match=r"scale has shape \(4,\); it must have shape \(4, 1\)"):
            call(q)


def test_a_block_for_channels_does_not_become_one_for_the_tensor():
    with pytest.raises(ValueError, match="3 axes, too few for the block"):
        fb.quantize(torch.ones(3, 4, 5), fb.Format("int8", (1, -1, -1, -1)))


@pytest.mark.parametrize("depth", [20, 100, 384])
def test_the_pairing_that_an_error_suggests_is_accepted(depth):
    def multiply(*kinds):
        x, w = (
            torch.empty(2, depth, device="meta")
            if kind == "unquantized"
            else fb.QTensor.empty((2, depth), kind, device="meta")
            for kind in kinds
        )
        assert fb.gemm(x, w).shape == (2, 2)

    kinds = ["unquantized", "nvfp4", "mxfp8", "int8[1,48]", "int4[1,24]", "e4m3[-1,1]", "e5m2[2,90]", "uint16[1,80]"]
    refused = 0
    for pair in itertools.product(kinds, kinds):
        try:
            multiply(*pair)
        except ValueError as error:
            refused += 1
            multiply(*re.search(r"pairing that can is (\S+) with (\S+);", str(error)).groups())
    assert refused >= 28  # every pair with the 16-bit format, or with blocks of 1 along K
