"""Which layers of a model a checkpoint has quantized, and their weights on a device."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.conventions.decoders import WEIGHTS_ALONE, Convention, Groups, Layer, Stored, is_quantized
from fewbits._checkpoints.conventions.restating import are_powers
from fewbits._checkpoints.folder.shards import Misfit, Shards, Unread, called, check_fit, read_plain
from fewbits._checkpoints.model.sites import Keys
from fewbits._formats import HALF_SCALES, SCALES, axis_blocks, has_global_scale, raw, with_scale
from fewbits._ops.gemm.pairing import check_pairing
from fewbits._qtensor import Calibrated, QTensor, assemble, is_odd, part_names
from fewbits.nn._convert.joined import by_expert
from fewbits.nn._convert.survey import Survey, is_transposed, survey
from fewbits.nn._experts.float_experts import FloatExperts
from fewbits.nn._layer import Input, layer_called
from fewbits.nn._recipes import Recipe

# The names of experts that are stored one by one where transformers knows them only fused. ModelOpt numbers them last.
_PIECES = (
    re.compile(r"(?P<module>.*)\.(?P<expert>\d+)\.(?P<part>gate|up|down)_proj\.weight"),
    re.compile(r"(?P<module>.*)\.(?P<part>gate|up|down)_projs?\.(?P<expert>\d+)\.weight"),
)


class Parameter(NamedTuple):
    """One of the model's, and what stands for it."""

    pieces: list[list[Stored]]  # one for all of it; or for each of the gate and up, one for each expert
    halves: tuple[slice, ...]  # the rows of each weight that experts make of it; none for a linear layer

    @property
    def first(self) -> Stored:
        return self.pieces[0][0]

    @property
    def stored(self) -> list[Stored]:
        return [stored for pieces in self.pieces for stored in pieces]

    @property
    def nbytes(self) -> int:
        """Of its weights, once they are loaded."""
        shape = self.first.shape if len(self.stored) == 1 else (len(self.stored), *self.first.shape)
        return _empty(shape, self.first.meant.weight, torch.device("meta")).nbytes

    def orders(self) -> torch.Tensor | None:
        """That of the columns of each expert, as [E, K], if the groups of any are scattered."""
        found = [[stored.order() for stored in each] for each in self.pieces]
        if all(order is None for each in found for order in each):
            return None
        usual = torch.arange(self.first.shape[-1], device="cpu")
        first, *others = (torch.stack([usual if order is None else order for order in each]) for each in found)
        if len(self.first.shape) == 3 or any(not torch.equal(first, other) for other in others):
            raise ValueError(
                f"tensors like {self.first.name!r} have scattered groups; each expert must have tensors of its own, "
                "and one order for its gate and up"
            )
        return first

    def weights(self, device: torch.device, rows: torch.Tensor | None = None) -> list[QTensor]:
        """`rows` is an order for those of each expert."""
        first = replace(self.first, device=device)
        if not self.halves:
            found = [placed(first.weight())]
        elif len(first.shape) == 2:
            found = [_stacked(each, device, rows) for each in self.pieces]
        else:
            whole = first.weight()
            # Where a block straddles the gate and up, they stay one tensor.
            straddled = first.shape[1] // 2 % max(axis_blocks(whole.format, 3)[1], 1) and not self.halves[0].step
            halves = (slice(None),) if straddled else self.halves
            found = [placed(whole[:, half], copy=len(halves) > 1) for half in halves]
        # Some checkpoints promise powers of two, and have other scales.
        if found[0].format.scale == "pow2" and not all(are_powers(q.scale) for q in found):
            return [assemble(q.data, q.scale, replace(q.format, scale="f32")) for q in found]
        return found

    def input(self, device: torch.device) -> Input:
        _, format, static = self.first.meant
        if format is None or not static:
            return format
        first, *others = [_joined(stored.given() for stored in each) for each in self.pieces]
        if any(not torch.equal(first[part], other[part]) for other in others for part in first):
            names = " and ".join(repr(each[0].name) for each in self.pieces)
            raise ValueError(f"tensors like {names} have one input, and different scales for it; {WEIGHTS_ALONE}")
        alike = all((values == values[0]).all() for values in first.values())
        given = {part: (values[0] if alike else values.view(-1, 1, 1)).to(device) for part, values in first.items()}
        return Calibrated(format, **given)


class Loose(NamedTuple):
    """Unquantized experts that are stored one by one, which transformers would not stack."""

    keys: list[list[str]]  # for each half of the parameter, one for each expert
    halves: tuple[slice, ...]
    transposed: bool

    def values(self, shards: Shards, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        whole = torch.empty(like.shape, dtype=dtype, device="cpu")
        for keys, rows in zip(self.keys, self.halves, strict=True):
            for matrix, key in zip(whole.mT if self.transposed else whole, keys, strict=True):
                matrix[rows] = read_plain(shards, key)
        return whole


class Found(NamedTuple):
    layers: dict[str, dict[str, Parameter]]  # the quantized parameters of each layer, in its order
    expanded: dict[str, Stored]  # matrices of modules that compute with them in their own way, such as routers
    loose: dict[str, Loose]

    @property
    def names(self) -> set[str]:
        """Those of the groups of tensors that it has taken."""
        held = [stored for each in self.layers.values() for parameter in each.values() for stored in parameter.stored]
        loose = {key for each in self.loose.values() for keys in each.keys for key in keys}
        return {stored.name for stored in (*held, *self.expanded.values())} | loose


def find_layers(keys: Keys, shards: Shards, groups: Groups, convention: Convention) -> Found:
    """Checked against the headers."""
    found, result = survey(keys.model, Recipe("fp8_row", skip=(), head="fp8_row")), Found({}, {}, {})
    sources, loose = (
        {target: [[name]] for target, name in keys.whole.items()} | keys.stacked,
        _loose(keys, found.experts),
    )
    for target, lists in loose.items():
        if sources.setdefault(target, lists) is not lists:
            raise ValueError(f"the checkpoint has both {sources[target][0][0]!r} and {lists[0][0]!r}")
    quantized: dict[str, dict[str, str]] = defaultdict(dict)  # for each layer, a tensor of each such parameter
    for target, lists in sources.items():
        if keys.model.get_parameter_or_buffer(target).is_floating_point():
            for name in (name for names in lists for name in names if is_quantized(shards, groups[name])):
                quantized[target.rpartition(".")[0]][target] = next(iter(groups[name].values()))
    reader = _Reader(keys, shards, groups, convention, sources, found)
    for name in dict.fromkeys([*quantized, *(target.rpartition(".")[0] for target in loose)]):
        try:
            if name not in quantized:
                result.loose.update(reader.loose(name, loose))
            elif name in found.linear or name in found.experts:
                result.layers[name] = reader.layer(name, quantized[name])
            else:
                result.expanded.update({target: reader.matrix(target, key) for target, key in quantized[name].items()})
        except ValueError as error:
            raise failure(name, error) from None
    _keep_narrow_scales([each for layer in result.layers.values() for p in layer.values() for each in p.pieces])
    return result


def _keep_narrow_scales(lists: list[list[Stored]]) -> None:
    """In place, those of 4-bit integers. All must have one dtype, or their layers could not be joined."""
    places = [
        (each, i)
        for each in lists
        for i, stored in enumerate(each)
        if stored.scheme.weight.element in ("int4", "uint4")
    ]
    dtypes = {each[i].scale_dtype for each, i in places}
    for scale in [each for each in HALF_SCALES if dtypes == {SCALES[each]}]:
        for each, i in places:
            scheme, meant = (s._replace(weight=with_scale(s.weight, scale)) for s in (each[i].scheme, each[i].meant))
            each[i] = replace(each[i], scheme=scheme, meant=meant)


def failure(layer: str, error: Exception) -> ValueError:
    message = f"{layer_called(layer)} cannot be loaded: {error}"
    if isinstance(error, Misfit):
        return Misfit(message, error.sizes)
    return Unread(message) if isinstance(error, Unread) else ValueError(message)


class _Reader(NamedTuple):
    keys: Keys
    shards: Shards
    groups: Groups
    convention: Convention
    sources: dict[str, list[list[str]]]
    found: Survey

    def layer(self, name: str, quantized: dict[str, str]) -> dict[str, Parameter]:
        experts = self.found.experts.get(name)
        halves = {f"{name}.weight": ()} if experts is None else _halves(name, experts)
        if strays := [key for target, key in quantized.items() if target not in halves]:
            raise ValueError(f"{called(self.shards, strays[0])} is quantized, but only the layer's matrices may be")
        if plain := [target for target in halves if target not in quantized]:
            raise ValueError(f"its {plain[0].rpartition('.')[2]} is missing or unquantized, unlike the rest")
        if experts is None and is_transposed(self.found.linear[name]) and not self.convention.has_conv1d:
            raise Unread("it is a Conv1D, and the convention does not say which way round that is stored")
        try:
            return {target: self._parameter(target, rows, False) for target, rows in halves.items()}
        except ValueError as error:
            # Some models' fused experts are published as [E, K, N]. One matrix may be square, but never both.
            if experts is None or not (experts.transposed or not self.keys.turnable.isdisjoint(halves)):
                raise
            try:
                return {target: self._parameter(target, rows, True) for target, rows in halves.items()}
            except ValueError as other:
                raise (other if isinstance(error, Misfit) and not isinstance(other, Misfit) else error) from None

    def matrix(self, target: str, key: str) -> Stored:
        layer, _, own = target.rpartition(".")
        weight = self.keys.model.get_parameter_or_buffer(target)
        if own != "weight" or weight.ndim != 2:
            reason = self.found.left.get(layer, "only matrices and the weights of experts may be")
            kind = Unread if weight.ndim > 1 else ValueError
            raise kind(f"{called(self.shards, key)} is quantized, but {reason}")
        if is_transposed(self.keys.model.get_submodule(layer)):
            raise Unread(f"{called(self.shards, key)} is quantized, but {self.found.left[layer]}")
        return self._stored(layer, self.sources[target][0][0], tuple(weight.shape), False)

    def loose(self, name: str, lists: dict[str, list[list[str]]]) -> Iterator[tuple[str, Loose]]:
        experts = self.found.experts[name]
        for target, halves in _halves(name, experts).items():
            if target in lists:
                count, rows, columns = self._shape(target)
                _check_complete(lists[target], count, len(halves))
                for key in (key for keys in lists[target] for key in keys):
                    check_fit(called(self.shards, key), self.shards[key].shape, (rows // len(halves), columns))
                yield target, Loose(lists[target], halves, experts.transposed)

    def _shape(self, target: str) -> tuple[int, ...]:
        """With K last."""
        layer, weight = target.rpartition(".")[0], self.keys.model.get_parameter(target)
        experts = self.found.experts.get(layer)
        transposed = is_transposed(self.found.linear[layer]) if experts is None else experts.transposed
        return tuple((weight.mT if transposed else weight).shape)

    def _parameter(self, target: str, halves: tuple[slice, ...], turned: bool) -> Parameter:
        layer, lists, shape = target.rpartition(".")[0], self.sources[target], self._shape(target)
        if len(shape) == 3 and _expert_of(lists[0][0]) is not None:
            _check_complete(lists, shape[0], len(halves))
            shape, turned = (shape[1] // len(halves), shape[2]), False
        found = Parameter([[self._stored(layer, name, shape, turned) for name in names] for names in lists], halves)
        if others := [each for each in found.stored if each.scheme != found.first.scheme]:
            raise Unread(f"{others[0].name!r} and {lists[0][0]!r} have different schemes; they must have the same")
        weight, activation, _ = found.first.meant
        for to in dict.fromkeys((None, activation)):
            try:
                check_pairing(to, weight, shape[-1], ("the input", "the weight"))
            except ValueError as error:
                cause = str(error).partition(". The nearest")[0]
                raise Unread(str(error) if to is None else f"{cause}; {WEIGHTS_ALONE}") from None
        experts = self.found.experts.get(layer)
        if (
            experts is not None
            and (experts.transposed or experts.biased or halves[0].step)
            and found.orders() is not None  # last, since it reads a tensor of each expert, perhaps from the hub
        ):
            raise Unread(
                "its groups are scattered over the row, by desc_act or actorder; that is not read for experts that "
                "have biases or are transposed"
            )
        return found

    def _stored(self, layer: str, name: str, shape: tuple[int, ...], turned: bool) -> Stored:
        module = self.keys.model.get_submodule(layer)
        classes = [kind.__name__ for kind in type(module).__mro__]
        classes += [] if isinstance(module, torch.nn.Embedding) else ["Linear"]
        keys, convention = self.groups[name], self.convention
        scheme = convention.scheme(Layer([name.removesuffix(".weight"), layer], classes, keys, self.shards))
        stored = convention.stored(self.shards, name, keys, shape, scheme, convention.meant(layer))
        (stored := replace(stored, turned=True) if turned else stored).check()
        return stored


def _halves(name: str, experts: FloatExperts) -> dict[str, tuple[slice, ...]]:
    return {f"{name}.{experts.first}": experts.halves, f"{name}.down_proj": (slice(None),)}


def _loose(keys: Keys, experts: dict[str, FloatExperts]) -> dict[str, list[list[str]]]:
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for match in filter(None, (pattern.fullmatch(key) for key in keys.foreign for pattern in _PIECES)):
        if (layer := keys.target(f"{match['module']}.down_proj").rpartition(".")[0]) in experts:
            target = "down_proj" if match["part"] == "down" else experts[layer].first
            found[f"{layer}.{target}", match["part"]].append(match[0])
    lists: dict[str, list[list[str]]] = defaultdict(list)
    for target, part in sorted(found):  # which puts the gate before up
        lists[target].append(found[target, part])
    return lists


def _expert_of(name: str) -> int | None:
    match = re.search(r"\.(\d+)\.\w+\.weight$", name) or re.search(r"_projs?\.(\d+)\.weight$", name)
    return int(match[1]) if match else None


def _check_complete(lists: list[list[str]], experts: int, parts: int) -> None:
    if len(lists) != parts:
        raise ValueError(f"it has {len(lists)} kinds of tensors like {lists[0][0]!r}; it must have {parts}")
    for names in lists:
        numbers = {_expert_of(name) for name in names}
        if missing := [number for number in range(experts) if number not in numbers]:
            raise Misfit(f"expert {missing[0]} has no tensor like {names[0]!r}", (len(numbers), experts))
        if len(names) > experts:
            message = f"there are {len(names)} tensors like {names[0]!r}; the config has {experts} experts"
            raise Misfit(message, (len(names), experts))


def _joined(given: Iterable[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    found = list(given)
    return {part: torch.cat([each[part] for each in found]) for part in found[0]}


def _parts(q: QTensor) -> Iterator[torch.Tensor]:
    return (raw(getattr(q, name)) for name in part_names(q.format))


def _empty(shape: tuple[int, ...], format: Any, device: torch.device) -> QTensor:
    """In the layout that `quantize` gives, with a global scale for each matrix."""
    format = by_expert(format) if len(shape) == 3 else format
    q = QTensor.empty(shape, format, device=device)
    if len(shape) == 2 or not has_global_scale(format):
        return q
    outer = torch.empty(shape[0], 1, 1, dtype=torch.float32, device=device)
    return assemble(q.data, q.scale, format, None, outer, is_odd(format, shape))


def placed(q: QTensor, copy: bool = False) -> QTensor:
    """In the layout that the kernels like best. Unless `copy`, a part that has it already is taken as it is."""
    like, parts = _empty(tuple(q.shape), q.format, torch.device("meta")), {}
    for name, wanted, part in zip(part_names(q.format), _parts(like), _parts(q), strict=True):
        if copy or part.stride() != wanted.stride():
            part = torch.empty_like(wanted, dtype=part.dtype, device=q.device).copy_(part)
        parts[name] = part.view(getattr(q, name).dtype)
    return assemble(format=like.format, odd=is_odd(q.format, q.shape), **parts)


def _stacked(experts: list[Stored], device: torch.device, rows: torch.Tensor | None) -> QTensor:
    stack = None
    for number, stored in enumerate(experts):
        q = replace(stored, device=device).weight()
        q = q if rows is None else q[rows[number].to(device)]
        stack = _empty((len(experts), *q.shape), q.format, device) if stack is None else stack
        if q.zero_point is not None and q.zero_point.itemsize > stack.zero_point.itemsize:  # type: ignore[union-attr]
            stack = assemble(stack.data, stack.scale, stack.format, stack.zero_point.int(), odd=stack._odd)  # type: ignore[union-attr]
        for target, part in zip(_parts(stack), _parts(q), strict=True):
            target[number].copy_(part)
    assert stack is not None
    return stack
