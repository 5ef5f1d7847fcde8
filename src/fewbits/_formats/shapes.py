"""The shapes of a format's data and of its grid of blocks."""

from collections.abc import Sequence

from fewbits._formats.elements import ELEMENTS
from fewbits._formats.format import WHOLE, Format


def data_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape in which the elements of a logical shape are stored."""
    if not ELEMENTS[format.element].packed:
        return tuple(shape)
    if not shape:
        raise ValueError(f"the tensor has no axes; {format} packs two to a byte, so it must have at least one")
    return (*shape[:-1], (shape[-1] + 1) // 2)


def axis_blocks(format: Format, ndim: int) -> tuple[int, ...]:
    """The block size along every axis of a tensor, with -1 for a whole axis."""
    if format.block is None:
        return (WHOLE,) * ndim
    extra = len(format.block) - ndim
    if extra <= 0:
        return (1,) * -extra + format.block
    if format.block[:extra] != (1,) * extra:
        raise ValueError(f"the tensor has {ndim} axes, too few for the blocks of {format}")
    return format.block[extra:]


def block_sizes(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """The elements in a full block along every axis: at least 1, and at most the axis."""
    blocks = axis_blocks(format, len(shape))
    return tuple(
        max(size if block == WHOLE else min(block, size), 1) for size, block in zip(shape, blocks, strict=True)
    )


def scale_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the block grid. One scale for the whole tensor has no axes."""
    if format.block is None:
        return ()
    blocks = axis_blocks(format, len(shape))
    return tuple(
        [1 if block == WHOLE else (size + block - 1) // block for size, block in zip(shape, blocks, strict=True)]
    )
