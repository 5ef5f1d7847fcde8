"""A fused function as a string, which is how it enters an operator and the key of its kernels.

The string is the number of inputs and then `op:type:args:constant` for each instruction, joined by ";".
Its loads are the function's arguments and its stores are the results. No kernel sees its operation `sloped`.
"""

import math
from collections.abc import Sequence

from fewbits._ir import Instruction, Node, Program, constant, flatten, rebuild, store

UNKNOWN_SLOPE = constant(math.nan, "f32")


def sloped(value: Node, *partials: tuple[Node, Node]) -> Node:
    """`value`, for `autodiff` to differentiate by these pairs of an argument and a derivative, and not by its steps."""
    return Node("sloped", value.type, (value, *[node for pair in partials for node in pair]))


def as_text(inputs: int, results: Sequence[Node]) -> str:
    program = flatten(store(place, result) for place, result in enumerate(results))
    return ";".join([str(inputs), *map(_written, program)])


def read_text(text: str) -> tuple[int, Program]:
    count, *steps = text.split(";")
    return int(count), tuple(map(_read, steps))


def inline(text: str, inputs: Sequence[Node], numbers: Sequence[Node]) -> list[Node]:
    """The function's results, in f32. `inputs` are any accumulators and then the values of its tensors."""
    count, program = read_text(text)
    if count != len(inputs):
        raise TypeError(f"the fused function takes {count} tensors; it was given {len(inputs)}")

    def bind(node: Node) -> Node:
        if node.op == "sloped":
            return node.args[0]
        if node.op not in ("load", "number"):
            return node
        given = (inputs if node.op == "load" else numbers)[node.constant]
        if given.type != node.type:
            raise TypeError(f"input {node.constant} of the fused function is {given.type}; it must be {node.type}")
        return given

    return [node.args[0] for node in rebuild(program, bind) if node.op == "store"]


def _written(step: Instruction) -> str:
    return f"{step.op}:{step.type}:{','.join(map(str, step.args))}:{'' if step.constant is None else step.constant}"


def _read(text: str) -> Instruction:
    op, type, args, constant = text.split(":")
    places = tuple(int(arg) for arg in args.split(",") if arg)
    return Instruction(op, type, places, int(constant) if constant.lstrip("-").isdigit() else constant or None)
