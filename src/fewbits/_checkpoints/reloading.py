"""Reading what `save_pretrained` wrote back into a live model, as transformers' Trainer does with `load_state_dict`."""

from pathlib import Path
from typing import Any

import torch

from fewbits._checkpoints.conventions.decoders import group_tensors, is_quantized
from fewbits._checkpoints.conventions.parsing import read_convention
from fewbits._checkpoints.folder.shards import Held
from fewbits._checkpoints.model.layers import failure
from fewbits._checkpoints.model.operands import Layers, Operands
from fewbits._checkpoints.model.origins import origin_of
from fewbits._checkpoints.model.sites import Keys, as_saved, matrices
from fewbits._formats import raw
from fewbits._qtensor import QTensor, assemble, is_odd, part_names
from fewbits.nn._experts.scattered import ScatteredExperts
from fewbits.nn._layer import layer_called
from fewbits.nn._transformed import TransformedLinear

State = dict[str, torch.Tensor]
_CALLED = Path("the state")


def translate(model: Any, state: State, prefix: str = "") -> None:
    """Gives the tensors of a checkpoint, or of any one of its shards, the keys and layout of the model's own state.

    A weight of which the state has only some pieces keeps its present values in the others. Whatever is not
    recognised stays as it is.
    """
    own = model.state_dict()
    given = {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}
    if given.keys() <= own.keys():
        return
    layers = Layers(model, own, _unwritten(model, given.keys() - own.keys()))
    before, found = set(given), dict[str, torch.Tensor]()
    _quantized(layers, own, given, found)
    _plain(layers, own, given, found)
    origin = origin_of(model, layers.keys) if given.keys() - own.keys() else None
    spare = {key.rpartition(".")[0] for key in origin.spare} if origin else set()
    for key in before:
        if key not in given or (key not in own and key.rpartition(".")[0] in spare):
            del state[prefix + key]
    state.update({prefix + key: tensor for key, tensor in found.items()})


def _unwritten(model: Any, foreign: set[str]) -> set[str]:
    """The layers that `save_pretrained` does not write: those within adapters, and those that transform their input.

    What a state has for the latter under `foreign` keys, such as an adapter of scattered experts, would be lost.
    """
    modules = dict(model.named_modules())
    transformed = {name for name, each in modules.items() if isinstance(each, TransformedLinear | ScatteredExperts)}
    for name in sorted(transformed):
        if lost := [key for key in foreign if key.startswith(f"{name}.")]:
            raise ValueError(
                f"{layer_called(name)} reorders or scales its input, as for scattered groups, so it has no place for "
                f"{min(lost)!r}; use fewbits.revert(model) first"
            )
    return transformed | {name for name in modules if name.endswith(".base_layer")}


def _quantized(layers: Layers, own: State, given: State, found: State) -> None:
    """Moves the layers' matrices from `given` to `found`. A state has no config, so the layers' own is taken."""
    held = Held(_CALLED, dict(given))
    groups = group_tensors(held, {}, own.__contains__, True)
    groups = {
        name: keys for name, keys in groups.items() if (is_quantized(held, keys) and name not in own) or len(keys) > 1
    }
    if not groups.keys() & {name for each in layers.operands.values() for name, _ in _pieces(each)}:
        return
    choice = layers.choice(portable=False)
    convention = read_convention(_CALLED, choice.config(layers.keys, {}), activations=True)
    for site in choice.sites:
        operands = layers.operands[site.name]
        if not (pieces := [(name, places) for name, places in _pieces(operands) if name in groups]):
            continue
        weights = [_copied(q) for q in operands.weights]
        for name, places in pieces:
            rows, columns = site.parts[places[0][1]].shape
            shape = (
                (rows, columns)
                if name.endswith(".weight")
                else (site.experts, rows * len(places) // site.experts, columns)
            )
            schemes = choice.written[site.name], choice.meant[site.name]
            stored = convention.stored(held, name, groups[name], shape, *schemes)
            try:
                stored.check()
                q, inputs = stored.weight(), stored.given()
            except ValueError as error:
                raise failure(site.name, ValueError(f"{error}; open other checkpoints with fewbits.load")) from None
            for expert, number in places:
                matrix = q if q.ndim == 2 else q[expert][site.parts[number].rows]
                index, within = operands.place(number)
                target = weights[index][expert] if site.experts else weights[index]
                _assign(target if within == slice(None) else target[within], matrix)
                for key, value in zip(operands.given_keys(number), inputs.values(), strict=True):
                    present = found.setdefault(key, own[key].clone())
                    (present[expert % len(present)] if present.ndim == 3 else present).fill_(value[0])
            for key in groups[name].values():
                del given[key]
        for name, weight in zip(operands.names, weights, strict=True):
            found |= weight.state_dict(f"{site.name}.{name}.")


def _pieces(operands: Operands) -> list[tuple[str, list[tuple[int, int]]]]:
    """Each name under which matrices may be stored, and the expert and the part of each of those."""
    site, every = operands.site, list(matrices(operands.site))
    found = [(f"{site.stem(*each)}.weight", [each]) for each in every]
    for parameter in dict.fromkeys(part.parameter for part in site.parts) if site.experts else ():
        found.append((parameter, [each for each in every if site.parts[each[1]].parameter == parameter]))
    return found


def _copied(q: QTensor) -> QTensor:
    """With a global scale for each expert, since the state may have one."""
    parts = {name: getattr(q, name).clone() for name in part_names(q.format)}
    if q.ndim == 3 and q.global_scale is not None and q.global_scale.numel() == 1:
        parts["global_scale"] = q.global_scale.expand(len(q), 1, 1).clone()
    return assemble(format=q.format, odd=is_odd(q.format, q.shape), **parts)


def _assign(target: QTensor, source: QTensor) -> None:
    if source.format.element != target.format.element:
        raise ValueError(f"the state has a weight in {source.format}; it must be in {target.format}")
    for name in part_names(target.format):
        place = raw(getattr(target, name))
        place.copy_(raw(getattr(source, name)).reshape(place.shape))


def _plain(layers: Layers, own: State, given: State, found: State) -> None:
    """Undoes the renaming, cutting and joining that transformers' checkpoints have."""
    keys: Keys = layers.keys
    for target, key in keys.whole.items():
        if key in given and key != target and target in own:
            found[target] = given.pop(key)
    for site in (each.site for each in layers.operands.values() if each.site.biased):
        first, down = (keys.whole[f"{part.parameter}_bias"] for part in (site.parts[0], site.parts[-1]))
        if first in given:
            bias = given.pop(first)
            found[f"{site.name}.gate_up_bias"] = torch.cat([bias[:, part.rows] for part in site.parts[:-1]], 1)
        if down in given:
            found[f"{site.name}.down_bias"] = given.pop(down)
    for target, lists in keys.stacked.items():
        for half, names in enumerate(lists if target in own else ()):
            for expert, key in enumerate(names):
                if key in given:
                    whole = found[target] if target in found else found.setdefault(target, own[target].clone())
                    whole[expert].chunk(len(lists))[half].copy_(given.pop(key))
    if targets := sorted(keys.rearranged & own.keys()):
        _rearranged(keys, {target: own[target] for target in targets}, given, found)


def _rearranged(keys: Keys, own: State, given: State, found: State) -> None:
    """Saving the number of each element shows where it goes."""
    sizes = [each.numel() for each in own.values()]
    numbers = torch.arange(sum(sizes), device="cpu").split(sizes)
    saved = as_saved(keys.model, {key: each.view(own[key].shape) for key, each in zip(own, numbers, strict=True)})
    if not (present := [key for key in saved if key in given]):
        return
    flat = torch.cat([each.detach().cpu().flatten() for each in own.values()])
    for key in present:
        flat[saved[key]] = given.pop(key).to(flat)
    found |= {key: each.view(own[key].shape) for key, each in zip(own, flat.split(sizes), strict=True)}
