"""Bad arguments raise before any launch, and the message names the argument and what it must be."""

import pytest
import torch

import fewbits as fb

X = torch.ones(4, 256)
QX, QW = fb.QTensor.empty((4, 256), "fp8_1x128"), fb.QTensor.empty((200, 256), "fp8_128x128")
BUFFER = torch.ones(8, 256)

CASES = [
    (ValueError, "element is 'e4m4'; it must be one of e4m3", lambda: fb.Format("e4m4", None)),
    (ValueError, "each size must be positive", lambda: fb.Format("e4m3", (0, 128))),
    (TypeError, "block is 128; it must be a tuple", lambda: fb.Format("e4m3", 128)),
    (ValueError, "scale is 'f64'", lambda: fb.Format("e4m3", None, scale="f64")),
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
    (ValueError, r"out.data has shape \(4, 256\)", lambda: fb.quantize(BUFFER, out=QX)),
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
    (ValueError, "it must be a matrix", lambda: fb.gemm(QX, QW[None])),
    (TypeError, "w is a tuple", lambda: fb.gemm(QX, (QW.data, QW.scale))),
    (TypeError, "dtype of w is torch.float8_e4m3fn", lambda: fb.gemm(QX, QW.data)),
    (TypeError, "neither operand is quantized", lambda: fb.gemm(X, X.half())),
    (ValueError, "w is on meta; it must be on cpu", lambda: fb.gemm(QX, QW.to("meta"))),
    (ValueError, r"bias has shape \(256,\); it must have shape \(200,\)", lambda: fb.gemm(QX, QW, bias=X[0])),
    (TypeError, "to is torch.int32", lambda: fb.gemm(QX, QW, to=torch.int32)),
    (ValueError, r"out has shape \(4, 256\)", lambda: fb.gemm(QX, QW, out=X)),
    (ValueError, "out overlaps x", lambda: fb.gemm(BUFFER[:4], QW, out=BUFFER[3:7, :200])),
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
