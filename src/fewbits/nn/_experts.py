"""The quantized mixture-of-experts layer."""

from dataclasses import replace
from typing import Any

import torch

from fewbits._checks import check_floats, check_shape, check_tensor
from fewbits._formats import WHOLE, Format, has_global_scale
from fewbits._fusion import Fused
from fewbits._ops.by_expert import check_for_sorted_rows
from fewbits._ops.moe import as_pair, check_experts, gate_epilogue, moe
from fewbits._ops.pairing import check_pairing
from fewbits._qtensor import Calibrated, QTensor, as_input, format_of
from fewbits.nn._experts_backward import Frozen, ThroughExperts
from fewbits.nn._float_experts import FloatExperts, Unsupported, holds_experts, read_experts
from fewbits.nn._joined import quantize_weight
from fewbits.nn._layer import Input, QuantizedLayer, as_parameter, describe_input, result_dtype
from fewbits.nn._recipes import Recipe, as_recipe
from fewbits.nn._trainable import TrainableLayer


class Experts(QuantizedLayer):
    """`fewbits.moe` with frozen, quantized weights. It is called as transformers calls its expert modules.

    The result has the input's dtype or, under autocast, the dtype of autocast. Gradients reach the input, the
    routing weights and the biases.

    Args:
        gate_up: [E, 2I, H] with the gate first, or a pair of [E, I, H]. The layer shares its memory.
        down: [E, H, I]. Likewise.
        gate_up_bias: [E, 2I] with the gate first. It becomes a parameter, and is not quantized.
        down_bias: [E, H]. Likewise.
        input_format: The format to which each input is quantized. None uses the input as it is. The layer keeps a
            copy of the parameters of a `Calibrated`, which may be [E, 1, 1] for a value in each expert.
        hidden_format: The same for the input of `down`.
        activation: As in `moe`. A `fuse` must have no tensors.
        limit: As in `glu`.
        alpha: As in `glu`.
        up_offset: As in `glu`.
    """

    __module__ = "fewbits.nn"  # pickles name the public path

    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None

    def __init__(
        self,
        gate_up: QTensor | tuple[QTensor, QTensor],
        down: QTensor,
        *,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        input_format: Format | str | Calibrated | None = None,
        hidden_format: Format | str | Calibrated | None = None,
        activation: str | Fused = "silu",
        limit: float | None = None,
        alpha: float = 1.0,
        up_offset: float = 0.0,
    ) -> None:
        super().__init__()
        epilogue = gate_epilogue(activation, limit, alpha, up_offset)
        if epilogue.tensors:
            raise ValueError("activation is a fuse with tensors, which the layer would not save; it must have none")
        if gate_up_bias is not None:
            check_floats("gate_up_bias", gate_up_bias)
        sizes = check_experts(gate_up, down, gate_up_bias, down_bias, epilogue.accumulators)
        self.num_experts, self.hidden_size, self.intermediate_size = sizes
        for name, to, columns in (("input_format", input_format, sizes[1]), ("hidden_format", hidden_format, sizes[2])):
            check_for_sorted_rows(name, to, self.num_experts, (1, columns), down.device)
            self._hold_input(name, as_input(to, name), down.device)
        self.activation, self.limit, self.alpha, self.up_offset = activation, limit, alpha, up_offset
        weights = {"gate": gate_up[0], "up": gate_up[1]} if isinstance(gate_up, tuple | list) else {"gate_up": gate_up}
        for name, weight in (weights | {"down": down}).items():
            if not isinstance(weight, QTensor):
                raise TypeError(
                    f"{name} is a {type(weight).__name__}; it must be a QTensor. "
                    "To quantize the experts of a transformers model, use Experts.from_float"
                )
            option = "hidden_format" if name == "down" else "input_format"
            check_pairing(format_of(self._input(option)), weight.format, weight.shape[-1], (option, name))
        self._hold(**weights, down=down)
        self.register_parameter("gate_up_bias", as_parameter(gate_up_bias))
        self.register_parameter("down_bias", as_parameter(down_bias))

    @classmethod
    def from_float(cls, experts: torch.nn.Module, recipe: Recipe | str = "fp8") -> "Experts":
        """A new layer from the present weights of one of transformers' expert modules, which is not changed."""
        if not isinstance(experts, torch.nn.Module) or not holds_experts(experts):
            raise TypeError(f"experts is a {type(experts).__name__}; it must be one of transformers' expert modules")
        recipe = as_recipe(recipe)
        try:
            found = read_experts(experts)
        except Unsupported as error:
            raise ValueError(f"experts cannot be converted: {error}") from None
        found.check("experts")
        return experts_like(found, _quantized(found, recipe), recipe.activation, recipe.activation, cls).train(
            experts.training
        )

    @property
    def gate_up(self) -> QTensor | tuple[QTensor, QTensor]:
        """As it was given. It shares the layer's memory."""
        return self._weight("gate_up") if "gate_up" in self._held else (self._weight("gate"), self._weight("up"))

    @property
    def down(self) -> QTensor:
        return self._weight("down")

    @property
    def input_format(self) -> Input:
        return self._input("input_format")

    @property
    def hidden_format(self) -> Input:
        return self._input("hidden_format")

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Takes [..., H], and each token's experts and their weights as [..., k]."""
        x, index, weights = by_token(hidden_states, top_k_index, top_k_weights)
        leaves = (x, weights, self.gate_up_bias, self.down_bias)
        if torch.is_grad_enabled() and any([getattr(each, "requires_grad", False) for each in leaves]):  # noqa: C419
            with torch.no_grad():
                result = self._moe(x, index, weights)
            result = ThroughExperts.apply(*leaves, index, result, self._frozen())
        else:
            result = self._moe(x, index, weights)
        return result if hidden_states.ndim == 2 else result.view(hidden_states.shape)

    def _moe(self, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        dtype, input_format = result_dtype(x), self.input_format
        return moe(
            x.to(dtype) if input_format is None else x,
            self.gate_up,
            self.down,
            index,
            weights,
            input_format=input_format,
            hidden_format=self.hidden_format,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            activation=self.activation,
            limit=self.limit,
            alpha=self.alpha,
            up_offset=self.up_offset,
            to=dtype,
        )

    def _frozen(self) -> Frozen:
        function, gate_up = gate_epilogue(self.activation, self.limit, self.alpha, self.up_offset), self.gate_up
        first: Any = as_pair(gate_up) if function.accumulators == 2 else (gate_up,)
        return Frozen(first, self.down, self.input_format, self.hidden_format, function)

    def extra_repr(self) -> str:
        options = (("limit", self.limit, None), ("alpha", self.alpha, 1), ("up_offset", self.up_offset, 0))
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, "
            f"bias={self.gate_up_bias is not None or self.down_bias is not None}, weight={self.down.format}, "
            f"input_format={describe_input(self.input_format)}, hidden_format={describe_input(self.hidden_format)}, "
            f"activation={self.activation if isinstance(self.activation, str) else 'fused'}"
        ) + "".join(f", {name}={value}" for name, value, default in options if value != default)


def by_token(x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
    """A layer's arguments, with their batch axes as one."""
    check_floats("hidden_states", x)
    if x.ndim == 2:
        return [x, index, weights]
    check_tensor("top_k_index", index)
    check_tensor("top_k_weights", weights)
    check_shape("top_k_index", index.shape, (*x.shape[:-1], *index.shape[-1:]))
    check_shape("top_k_weights", weights.shape, index.shape)
    return [torch.atleast_2d(each).flatten(0, -2) for each in (x, index, weights)]


def by_expert(format: Format) -> Format:
    """What a format for one matrix means for a stack of them: a scale for the tensor becomes one for each."""
    return replace(format, block=(WHOLE, WHOLE)) if format.block is None else format


def quantize_experts(weight: torch.Tensor, format: Format) -> QTensor:
    """Each matrix of [E, N, K] as it would be quantized alone."""
    if has_global_scale(format):
        return QTensor.cat([quantize_weight(matrix, by_expert(format)) for matrix in weight.split(1)])
    return quantize_weight(weight, by_expert(format))


def adopt_experts(found: FloatExperts, recipe: Recipe) -> None:
    become(found.module, experts_like(found, _quantized(found, recipe), recipe.activation, recipe.activation))


def become(module: torch.nn.Module, layer: Experts) -> None:
    """Turns the module into an `Experts`. It stays the same object, so its hooks and every reference to it hold."""
    if isinstance(module, TrainableLayer):
        module._leave_training()
    hooks_and_mode = vars(torch.nn.Module()).keys() - {
        "_parameters",
        "_buffers",
        "_non_persistent_buffers_set",
        "_modules",
    }
    vars(module).update({name: value for name, value in vars(layer).items() if name not in hooks_and_mode})
    module.__class__ = Experts


def _quantized(found: FloatExperts, recipe: Recipe) -> list[QTensor]:
    return [quantize_experts(weight, recipe.weight) for weight in found.weights()]


def experts_like(
    found: FloatExperts,
    weights: list[QTensor],
    input_format: Input,
    hidden_format: Input,
    kind: type[Experts] = Experts,
) -> Experts:
    """A layer with the biases and the activation of the module, and these weights, of which down is the last."""
    *first, down = weights
    gate_up: Any = tuple(first) if len(first) == 2 else first[0]
    gate_up_bias, down_bias = found.biases()
    return kind(
        gate_up,
        down,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        input_format=input_format,
        hidden_format=hidden_format,
        activation=found.activation,
    )
