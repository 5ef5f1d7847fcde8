"""Each preset's rounding of a matrix, written without fewbits."""

from functools import partial

import torch
import torch.nn.functional as F


def e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def e2m1(x):
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-6, 6)


def in_blocks(matrix, block, element, scale_of):
    """A size of None is a whole axis."""
    (rows, columns), (down, across) = matrix.shape, [a or b for a, b in zip(block, matrix.shape, strict=True)]
    padded = F.pad(matrix, (0, -columns % across, 0, -rows % down))
    blocks = padded.reshape(-1, down, padded.shape[1] // across, across)
    scale = scale_of(blocks.abs().amax((1, 3), keepdim=True)).clamp(min=2.0**-126)
    return (element(blocks / scale) * scale).view_as(padded)[:rows, :columns]


def nvfp4(matrix):
    outer = matrix.abs().max() / (448 * 6)
    return in_blocks(matrix, (1, 16), e2m1, lambda amax: e4m3((amax / 6 / outer).clamp(min=2**-6)) * outer)


def scaled(block, element, largest):
    return partial(in_blocks, block=block, element=element, scale_of=lambda amax: amax / largest)


def mx(element, largest):
    return partial(in_blocks, block=(1, 32), element=element, scale_of=lambda a: (a / largest).log2().ceil().exp2())


ROUNDED = {
    "fp8_128x128": scaled((128, 128), e4m3, 448),
    "fp8_1x128": scaled((1, 128), e4m3, 448),
    "fp8_row": scaled((1, None), e4m3, 448),
    "fp8_tensor": scaled((None, None), e4m3, 448),
    "mxfp8": mx(e4m3, 448),
    "mxfp4": mx(e2m1, 6),
    "nvfp4": nvfp4,
    "int8_row": scaled((1, None), torch.round, 127),
    "int4_1x128": scaled((1, 128), torch.round, 7),
    None: lambda matrix: matrix,
}
