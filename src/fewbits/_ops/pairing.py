"""Which formats a product takes."""

from fewbits._formats import WHOLE, Format

K_BLOCK_UNIT = 32  # the depth of one FP8 matrix instruction


def check_multipliable(name: str, format: Format, depth: int | None = None) -> None:
    """Refuses a format that the kernels cannot multiply, at a given K or, without one, at every K."""
    if format.element not in ("e4m3", "e5m2") or format.scale not in ("f32", "pow2"):
        raise ValueError(
            f"{name} is {format}; gemm needs FP8 elements with float32 scales. To convert a QTensor, "
            "pass it to quantize with a format such as fp8_1x128"
        )
    block = format.block[-1] if format.block else WHOLE if format.block is None else 1
    if block != WHOLE and block % K_BLOCK_UNIT and (depth is None or block < depth):
        raise ValueError(
            f"{name} is {format}, with blocks of {block} along K; they must be whole rows or a multiple of "
            f"{K_BLOCK_UNIT}. Quantize {name} with its blocks along the last axis"
        )
