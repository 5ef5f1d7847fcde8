"""A model's quantized layers as the matrices of a checkpoint."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from fewbits._checkpoints.conventions.choosing import Choice, for_layers
from fewbits._checkpoints.conventions.restating import Matrix, Scheme, are_powers, under_one_global_scale
from fewbits._checkpoints.folder.configs import build, forget_storage
from fewbits._checkpoints.folder.shards import one_line
from fewbits._checkpoints.model.sites import Keys, Part, Site, matrices
from fewbits._checkpoints.ties import untied
from fewbits._checks import FLOATS, check_shape
from fewbits._formats import WHOLE, Format, axis_blocks, has_global_scale, with_blocks
from fewbits._qtensor import Calibrated, QTensor, format_of
from fewbits.nn import Embedding, Linear
from fewbits.nn._convert.survey import survey
from fewbits.nn._experts.scattered import ScatteredExperts
from fewbits.nn._layer import QuantizedLayer, layer_called
from fewbits.nn._recipes import Recipe
from fewbits.nn._transformed import TransformedLinear

State = Mapping[str, torch.Tensor]


class Operands:
    """One layer's weights and inputs, as a state has them."""

    def __init__(self, site: Site, layer: Any, state: State) -> None:
        if isinstance(layer, TransformedLinear | ScatteredExperts):
            raise ValueError(
                f"{layer_called(site.name)} reorders or scales its input, as for scattered groups, which no convention "
                "that is written does. Its state_dict can be saved, and after fewbits.revert(model) the model can"
            )
        if isinstance(layer, Linear | Embedding):
            self.names, inputs = ["weight"], ["activation"]
        else:
            self.names = ["gate", "up", "down"] if isinstance(layer.gate_up, tuple) else ["gate_up", "down"]
            inputs = [*["input_format"] * (len(self.names) - 1), "hidden_format"]
        self.weights = [QTensor.from_state_dict(state, f"{site.name}.{name}.") for name in self.names]
        self.inputs = [(f"{site.name}.{name}", getattr(layer, name, None)) for name in inputs]
        self._state, self._rescaled = state, dict[tuple[int, int], QTensor]()
        if len(site.parts) > len(self.names):
            rows, columns = site.parts[0].shape
            if rows % max(axis_blocks(self.weights[0].format, 3)[1], 1):
                both = Part(site.parts[0].parameter, (2 * rows, columns), slice(None), ())
                site = site._replace(parts=(both, site.parts[2]), straddled=True)
        self.site = site._replace(unreachable=False)

    @property
    def scheme(self) -> Scheme:
        found = {
            Scheme(_of_a_matrix(weight.format), format_of(to), isinstance(to, Calibrated))
            for weight, (_, to) in zip(self.weights, self.inputs, strict=True)
        }
        if len(found) > 1:
            raise ValueError(f"the matrices of {layer_called(self.site.name)} differ in their formats")
        return found.pop()

    def place(self, number: int) -> tuple[int, slice]:
        """Which of the weights holds a part, and in which of its rows."""
        if len(self.site.parts) == len(self.names):
            return number, slice(None)
        rows = self.site.parts[0].shape[0]
        return (1, slice(None)) if number == 2 else (0, slice(number * rows, (number + 1) * rows))

    def given_keys(self, number: int) -> list[str]:
        """Those of the state for the scale of a part's input, and for its zero point."""
        stem, to = self.inputs[self.place(number)[0]]
        if not isinstance(to, Calibrated):
            return []
        if has_global_scale(to.format) and to.scale is not None:
            raise ValueError(f"the input of {layer_called(self.site.name)} has many given scales; a file has one")
        parts = ["global_scale"] if has_global_scale(to.format) else ["scale", "zero_point"]
        return [f"{stem}.{part}" for part in parts if getattr(to, part) is not None]

    def matrix(self, expert: int, number: int) -> Matrix:
        index, rows = self.place(number)
        weight = self.weights[index][expert] if self.site.experts else self.weights[index]
        weight = self._rescaled.get((expert, number), weight if rows == slice(None) else weight[rows])
        check_shape(f"the weight of {layer_called(self.site.name)}", weight.shape, self.site.parts[number].shape)
        given = [self._state[key] for key in self.given_keys(number)]
        given = [each[expert % len(each)] if each.ndim == 3 else each for each in given]
        if any(each.numel() != 1 for each in given):
            raise ValueError(f"the input of {layer_called(self.site.name)} has many given scales; a file has one")
        return Matrix(weight, *given)

    def rescale(self, expert: int, number: int, weight: QTensor) -> None:
        self._rescaled[expert, number] = weight


class Layers:
    """The quantized layers of a model, and the unquantized twin that a reader builds from its config."""

    def __init__(self, model: Any, state: State, left: Collection[str] = (), untie: bool = True) -> None:
        """With `untie`, a head that shares a quantized embedding is a matrix of its own, if the config allows."""
        found_in = {name: each for name, each in model.named_modules() if isinstance(each, QuantizedLayer)}
        self.modules = {name: each for name, each in found_in.items() if name not in left}
        tables = {name: id(each.weight) for name, each in self.modules.items() if isinstance(each, Embedding)}
        self.keys, self.dtype = Keys.usual(untied(_twin(model)) if tables and untie else _twin(model)), model.dtype
        found = survey(self.keys.model, Recipe("fp8_row", skip=(), head="fp8_row"))
        own = found._replace(
            linear={name: each for name, each in found.linear.items() if name in self.modules},
            experts={name: each for name, each in found.experts.items() if name in self.modules},
        )
        self.operands = {site.name: Operands(site, self.modules[site.name], state) for site in self.keys.sites(own)}
        written = {weight for name, weight in tables.items() if name in self.operands}
        sharing = {name for name in own.linear if id(self.modules[name].weight) in written}
        if strangers := sorted(self.modules.keys() - self.operands.keys() - sharing):
            raise ValueError(
                f"{layer_called(strangers[0])} is not one that the model's config gives, so nothing reads it"
            )

    def choice(self, portable: bool | None) -> Choice:
        schemes = {name: each.scheme for name, each in self.operands.items()}
        unshared = {
            name
            for names in {each.site.joined for each in self.operands.values()}
            for name in names
            if len(set(map(schemes.get, names))) == 1 and not self._share(names)
        }
        sites = [
            each.site._replace(unshared=name in unshared, inexact=_is_inexact(each), tiny=_is_tiny(each, self.dtype))
            for name, each in self.operands.items()
        ]
        return for_layers(sites, schemes, portable)

    def _share(self, names: tuple[str, ...]) -> bool:
        """Gives the matrices that servers join one global scale, if that changes no value."""
        first = self.operands[names[0]]
        if not has_global_scale(first.scheme.weight):
            return True
        members = [(self.operands[name], 0) for name in names]
        if first.site.experts:
            members = [(first, number) for number in range(len(first.site.parts) - 1)]
        for expert in range(max(first.site.experts, 1)):
            weights, inputs, _ = zip(*(each.matrix(expert, number) for each, number in members), strict=True)
            if first.scheme.static and len({float(scale) for scale in inputs}) > 1:
                return False
            if any(q.global_scale.numel() > 1 for q in weights):
                return False
            if len({float(q.global_scale) for q in weights}) > 1:
                if (alike := under_one_global_scale(list(weights))) is None:
                    return False
                for (each, number), weight in zip(members, alike, strict=True):
                    each.rescale(expert, number, weight)
        return True


def _twin(model: Any) -> Any:
    try:
        twin = build(type(model), model.config)
    except Exception as error:  # transformers and the libraries under it have no common base for their errors
        raise ValueError(f"its config describes no model that transformers can build: {one_line(error)}") from error
    forget_storage(twin.config)
    return twin


def _is_inexact(operands: Operands) -> bool:
    """Whether a global scale has no exact reciprocal."""
    scheme = operands.scheme
    scales = [q.global_scale for q in operands.weights if q.global_scale is not None]
    if scheme.static and scheme.activation is not None and has_global_scale(scheme.activation):
        scales += [operands.matrix(*each)[1] for each in matrices(operands.site)]  # type: ignore[misc]
    return not all(map(are_powers, scales))


def _is_tiny(operands: Operands, dtype: torch.dtype) -> bool:
    """Whether rounding the scales to the model's dtype would move a weight by more than bfloat16 would the largest."""
    scales = [q.scale.float() for q in operands.weights if q.scale.dtype in FLOATS and q.scale.numel()]
    return any(bool((each.to(dtype).float() - each).abs().max() > 2.0**-8 * each.abs().max()) for each in scales)


def _of_a_matrix(format: Format) -> Format:
    block = axis_blocks(format, 3)[1:]
    return replace(format, block=None) if block == (WHOLE, WHOLE) else with_blocks(format, block)
