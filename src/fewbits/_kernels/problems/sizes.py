"""Arithmetic on sizes, for planners. Triton's own functions take microseconds when they are called from the host."""


def cdiv(size: int, unit: int) -> int:
    return -(-size // unit)


def next_power_of_2(size: int) -> int:
    return size and 1 << (size - 1).bit_length()
