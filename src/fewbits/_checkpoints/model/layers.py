"""Which layers of a model a checkpoint has quantized, and their weights on a device."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.conventions.decoders import Stored, is_quantized
from fewbits._checkpoints.conventions.parsing import WEIGHTS_ALONE, Convention
from fewbits._checkpoints.conventions.restating import are_powers
from fewbits._checkpoints.folder.shards import Misfit, Shards, called
from fewbits._checkpoints.model.sites import Keys
from fewbits._formats import axis_blocks, has_global_scale, raw
from fewbits._ops.gemm.pairing import check_pairing
from fewbits._qtensor import Calibrated, QTensor, assemble, is_odd, part_names
from fewbits.nn._convert.joined import by_expert
from fewbits.nn._convert.survey import is_transposed, survey
from fewbits.nn._experts.float_experts import FloatExperts
from fewbits.nn._layer import Input, layer_called
from fewbits.nn._recipes import Recipe

Groups = dict[str, dict[str, str]]

# The names of experts that are stored one by one where transformers knows them only fused.
_PIECE = re.compile(r"(.*)\.(\d+)\.(gate|up|down)_proj\.weight")


class Parameter(NamedTuple):
    """One of the model's, and what stands for it."""

    pieces: list[list[Stored]]  # one for all of it; or for each of the gate and up, one for each expert
    halves: tuple[slice, ...]  # the rows of each weight that experts make of it; none for a linear layer

    def weights(self, device: torch.device) -> list[QTensor]:
        first = self.pieces[0][0]
        if not self.halves:
            found = [_placed(first.weight(), device)]
        elif len(first.shape) == 2:
            found = [_stacked(each, device) for each in self.pieces]
        else:
            whole = first.weight()
            # Where a block straddles the gate and up, they stay one tensor.
            straddled = first.shape[1] // 2 % max(axis_blocks(whole.format, 3)[1], 1)
            found = [_placed(whole[:, rows], device) for rows in ((slice(None),) if straddled else self.halves)]
        # Some checkpoints promise powers of two, and have other scales.
        if found[0].format.scale == "pow2" and not all(are_powers(q.scale) for q in found):
            return [assemble(q.data, q.scale, replace(q.format, scale="f32")) for q in found]
        return found

    def input(self, device: torch.device) -> Input:
        _, format, static = self.pieces[0][0].meant
        if format is None or not static:
            return format
        first, *others = [_joined(stored.given() for stored in each) for each in self.pieces]
        if any(not torch.equal(first[part], other[part]) for other in others for part in first):
            names = " and ".join(repr(each[0].name) for each in self.pieces)
            raise ValueError(f"tensors like {names} have one input, and different scales for it; {WEIGHTS_ALONE}")
        alike = all((values == values[0]).all() for values in first.values())
        given = {part: (values[0] if alike else values.view(-1, 1, 1)).to(device) for part, values in first.items()}
        return Calibrated(format, **given)


def find_layers(keys: Keys, shards: Shards, groups: Groups, convention: Convention) -> dict[str, dict[str, Parameter]]:
    """The quantized parameters of each layer, in its order, checked against the headers."""
    found, layers = survey(keys.model, Recipe("fp8_row", skip=(), head="fp8_row")), {}
    sources = {target: [[name]] for target, name in keys.whole.items()} | keys.stacked
    for target, lists in _loose_pieces(keys, found.experts).items():
        if sources.setdefault(target, lists) is not lists:
            raise ValueError(f"the checkpoint has both {sources[target][0][0]!r} and {lists[0][0]!r}")
    quantized: dict[str, dict[str, str]] = defaultdict(dict)  # for each layer, a tensor of each such parameter
    for target, lists in sources.items():
        if keys.model.get_parameter_or_buffer(target).is_floating_point():
            for name in (name for names in lists for name in names if is_quantized(shards, groups[name])):
                quantized[target.rpartition(".")[0]][target] = next(iter(groups[name].values()))
    for name in quantized:
        try:
            halves = _halves(name, found.linear.get(name), found.experts.get(name), convention.verbatim)
            if strays := [key for target, key in quantized[name].items() if target not in halves]:
                reason = found.left.get(
                    name, "only the weights of linear layers, experts and the input embedding may be"
                )
                raise ValueError(f"{called(shards, strays[0])} is quantized, but {reason}")
            if plain := [target for target in halves if target not in quantized[name]]:
                raise ValueError(f"its {plain[0].rpartition('.')[2]} is missing or unquantized, unlike the rest")
            layers[name] = {
                target: _parameter(keys.model, target, sources[target], rows, shards, groups, convention)
                for target, rows in halves.items()
            }
        except ValueError as error:
            raise failure(name, error) from None
    return layers


def failure(layer: str, error: Exception) -> ValueError:
    message = f"{layer_called(layer)} cannot be loaded: {error}"
    return Misfit(message, error.sizes) if isinstance(error, Misfit) else ValueError(message)


def _halves(name: str, linear: Any, experts: FloatExperts | None, verbatim: bool) -> dict[str, tuple[slice, ...]]:
    if experts is not None:
        return {f"{name}.{experts.first}": experts.halves, f"{name}.down_proj": (slice(None),)}
    return {} if linear is None or (is_transposed(linear) and not verbatim) else {f"{name}.weight": ()}


def _loose_pieces(keys: Keys, experts: dict[str, FloatExperts]) -> dict[str, list[list[str]]]:
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for match in filter(None, map(_PIECE.fullmatch, keys.foreign)):
        if match[1] in experts:
            target = "down_proj" if match[3] == "down" else experts[match[1]].first
            found[f"{match[1]}.{target}", match[3]].append(match[0])
    lists: dict[str, list[list[str]]] = defaultdict(list)
    for target, part in sorted(found):  # which puts the gate before up
        lists[target].append(found[target, part])
    return lists


def _parameter(
    model: Any,
    target: str,
    lists: list[list[str]],
    halves: tuple[slice, ...],
    shards: Shards,
    groups: Groups,
    convention: Convention,
) -> Parameter:
    layer = target.rpartition(".")[0]
    module, shape = model.get_submodule(layer), tuple(model.get_parameter(target).shape)
    transposed = len(shape) == 3 and module.is_transposed
    shape = (shape[0], shape[2], shape[1]) if transposed else shape[::-1] if is_transposed(module) else shape
    if len(shape) == 3 and _expert_of(lists[0][0]) is not None:
        _check_complete(lists, shape[0], len(halves))
        shape = (shape[1] // len(halves), shape[2])
    elif transposed and "blocks" not in groups[lists[0][0]]:
        raise ValueError(f"no convention says which way round {lists[0][0]!r} is stored; only MXFP4 is read here")
    classes = [kind.__name__ for kind in type(module).__mro__]
    classes += [] if isinstance(module, torch.nn.Embedding) else ["Linear"]
    pieces: list[list[Stored]] = [[] for _ in lists]
    for names, each in zip(lists, pieces, strict=True):
        for name in names:
            scheme = convention.scheme([name.removesuffix(".weight"), layer], classes, groups[name])
            each.append(
                Stored(shards, convention, name, groups[name], shape, scheme, convention.meant(layer) or scheme)
            )
            if scheme != pieces[0][0].scheme:
                raise ValueError(f"{name!r} and {lists[0][0]!r} have different schemes; they must have the same")
            each[-1].check()
    weight, activation, _ = pieces[0][0].meant
    check_pairing(None, weight, shape[-1], ("the input", "the weight"))
    try:
        check_pairing(activation, weight, shape[-1], ("the input", "the weight"))
    except ValueError as error:
        raise ValueError(f"{str(error).partition('. The nearest')[0]}; {WEIGHTS_ALONE}") from None
    return Parameter(pieces, halves)


def _expert_of(name: str) -> int | None:
    match = re.search(r"\.(\d+)\.\w+\.weight$", name)
    return int(match[1]) if match else None


def _check_complete(lists: list[list[str]], experts: int, parts: int) -> None:
    if len(lists) != parts:
        raise ValueError(f"it has {len(lists)} kinds of tensors like {lists[0][0]!r}; it must have {parts}")
    for names in lists:
        numbers = {_expert_of(name) for name in names}
        if missing := [number for number in range(experts) if number not in numbers]:
            raise Misfit(f"expert {missing[0]} has no tensor like {names[0]!r}", (len(numbers), experts))
        if len(numbers) > experts:
            message = f"there are {len(numbers)} tensors like {names[0]!r}; the config has {experts} experts"
            raise Misfit(message, (len(numbers), experts))


def _joined(given: Iterable[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    found = list(given)
    return {part: torch.cat([each[part] for each in found]) for part in found[0]}


def _parts(q: QTensor) -> Iterator[torch.Tensor]:
    return (raw(getattr(q, name)) for name in part_names(q.format))


def _empty(shape: tuple[int, ...], like: QTensor, device: torch.device) -> QTensor:
    """In the layout that `quantize` gives, with a global scale for each matrix."""
    format = by_expert(like.format) if len(shape) == 3 else like.format
    q = QTensor.empty(shape, format, device=device)
    if len(shape) == 2 or not has_global_scale(format):
        return q
    outer = torch.empty(shape[0], 1, 1, dtype=torch.float32, device=device)
    return assemble(q.data, q.scale, format, None, outer, is_odd(format, shape))


def _placed(q: QTensor, device: torch.device) -> QTensor:
    placed = _empty(tuple(q.shape), q, device)
    for target, part in zip(_parts(placed), _parts(q), strict=True):
        target.copy_(part)
    return placed


def _stacked(experts: list[Stored], device: torch.device) -> QTensor:
    stack = None
    for number, stored in enumerate(experts):
        q = stored.weight()
        stack = _empty((len(experts), *q.shape), q, device) if stack is None else stack
        for target, part in zip(_parts(stack), _parts(q), strict=True):
            target[number].copy_(part)
    assert stack is not None
    return stack
