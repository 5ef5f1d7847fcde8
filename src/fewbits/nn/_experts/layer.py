"""The quantized mixture-of-experts layer."""

import copy
from typing import Any

import torch

from fewbits._checks import check_floats, check_shape, check_tensor
from fewbits._formats import Format
from fewbits._fusion import Fused
from fewbits._ops.gemm.pairing import check_pairing
from fewbits._ops.moe.api import as_pair, check_experts, check_routing, gate_epilogue, held_experts, moe
from fewbits._ops.moe.backward import Route
from fewbits._ops.moe.by_expert import check_for_sorted_rows
from fewbits._qtensor import Calibrated, QTensor, as_input, format_of, pieces_of, unwrapped
from fewbits.nn._convert.joined import quantize_experts
from fewbits.nn._experts.backward import Frozen, ThroughExperts, for_route
from fewbits.nn._experts.float_experts import FloatExperts, Unsupported, halves_of, holds_experts, read_experts
from fewbits.nn._interop.offloading import change_class
from fewbits.nn._layer import (
    Input,
    QuantizedLayer,
    as_parameter,
    check_local,
    describe_input,
    result_dtype,
    through_quantizing,
)
from fewbits.nn._recipes import Recipe, as_recipe
from fewbits.nn._training.expert_steps import step_by_step
from fewbits.nn._training.layer import Quantizer, TrainableLayer
from fewbits.nn._training.linear import linear
from fewbits.nn._weight.state import whole_weight
from fewbits.nn._weight.tensor import Weight, in_place_of


class Experts(QuantizedLayer):
    """`fewbits.moe` with frozen, quantized weights. It is called as transformers calls its expert modules.

    The result has the input's dtype or, under autocast, the dtype of autocast. Gradients reach the input, the
    routing weights and the biases. Its weights are the parameters `gate_up_proj`, or `up_proj` where there is no gate,
    and `down_proj`, which are `Weight`s.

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
    down_proj: Weight
    is_transposed = False  # whether the parameters are [E, K, N], which peft asks too
    _first: str  # the name of the parameter before the activation
    _second = "down_proj"  # and of that after it
    _interleaved = False  # whether the rows of its gate and up alternate
    _float_module: tuple[type, dict[str, Any]] | None = None  # the class and the attributes of the one that it was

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
        dtype = down.dtype if isinstance(down, Weight) else getattr(down_bias, "dtype", None)
        gate_up, down = held_experts(gate_up), unwrapped(down)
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
        self._first = "gate_up_proj" if epilogue.accumulators == 2 else "up_proj"
        self.register_parameter(self._first, Weight(gate_up, dtype=dtype))  # type: ignore[arg-type]
        self.down_proj = Weight(down, dtype=dtype)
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
        found.check("experts", recipe.weight)
        *first, down = found.weights()
        weights = [*quantize_experts(first, recipe.weight), *quantize_experts([down], recipe.weight)]
        return experts_like(found, weights, recipe.activation, recipe.activation, cls).train(experts.training)

    @property
    def gate_up(self) -> QTensor | tuple[QTensor, QTensor]:
        """As it was given. It shares the layer's memory."""
        pieces: Any = pieces_of(getattr(self, self._first))
        return pieces if pieces[1:] else pieces[0]

    @property
    def down(self) -> QTensor:
        return pieces_of(getattr(self, self._second))[0]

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
        first, down = getattr(self, self._first), getattr(self, self._second)
        if not (self._is_held(first, self._interleaved) and self._is_held(down, False)):
            result = self._with_computed_weights(x, index, weights)
        elif torch.is_grad_enabled() and any([getattr(each, "requires_grad", False) for each in leaves]):  # noqa: C419
            with torch.no_grad():
                result = self._moe(x, index, weights)
            result = ThroughExperts.apply(*leaves, index, result, self._frozen())
        else:
            result = self._moe(x, index, weights)
        return result if hidden_states.ndim == 2 else result.view(hidden_states.shape)

    def _is_held(self, weight: torch.Tensor, interleaved: bool) -> bool:
        """Whether its QTensors are those of `moe`, as they are unless a parametrization or an adapter computes it."""
        if not isinstance(weight, Weight):
            return False
        return weight._is_whole and weight._transposed == self.is_transposed and weight._interleaved == interleaved

    def _with_computed_weights(self, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        dtype, function = result_dtype(x), gate_epilogue(self.activation, self.limit, self.alpha, self.up_offset)
        stacks = [getattr(self, self._first), getattr(self, self._second)]
        check_local(*stacks)
        check_routing(x, index, weights, self.hidden_size, stacks[1].device)
        biases, inputs = (self._first_bias(), self.down_bias), (self.input_format, self.hidden_format)

        def product(number: int, rows: torch.Tensor, route: Route) -> torch.Tensor:
            stack = stacks[number].clone() if isinstance(stacks[number], Weight) else stacks[number]
            rows = through_quantizing(rows, for_route(inputs[number], route))
            stack, plain = stack.mT if self.is_transposed else stack, Quantizer(None, None, None, False)
            return linear(rows, stack, biases[number], plain, dtype, offs=route.offs)

        return step_by_step(x, index, weights, self.num_experts, product, function, self._halves())

    def _halves(self) -> tuple[slice, ...]:
        """The rows of its first parameter that give each argument of the activation."""
        return halves_of(self.intermediate_size)[self._interleaved] if "gate" in self._first else (slice(None),)

    def _first_bias(self) -> Any:
        """In the order of its weight's rows."""
        if self.gate_up_bias is None or not self._interleaved:
            return self.gate_up_bias
        return torch.stack(self.gate_up_bias.chunk(2, 1), 2).flatten(1)

    def _to_float(self, weights: dict[str, torch.nn.Parameter]) -> None:
        if self._float_module is None:
            raise ValueError("these experts were not made from a float module, so there is none to become")
        kind, attributes = self._float_module
        parameters = {name: weights.get(name, self._parameters[name]) for name in (self._first, "down_proj")}
        if (bias := self.gate_up_bias) is not None:
            in_order = torch.nn.Parameter(self._first_bias().detach(), bias.requires_grad)
            parameters[f"{self._first}_bias"] = in_order if self._interleaved else bias
            parameters["down_proj_bias"] = self.down_bias
        _exchange(self, attributes | {"_parameters": parameters})
        change_class(self, kind)

    def __getstate__(self) -> dict[str, Any]:
        """pickle cannot name a class that was made inside a function."""
        is_local = self._float_module is not None and "<locals>" in self._float_module[0].__qualname__
        return super().__getstate__() | ({"_float_module": None} if is_local else {})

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
            f"bias={self.gate_up_bias is not None or self.down_bias is not None}, "
            f"weight={getattr(whole_weight(getattr(self, self._second)), 'format', 'computed')}, "
            f"input_format={describe_input(self.input_format)}, hidden_format={describe_input(self.hidden_format)}, "
            f"activation={self.activation if isinstance(self.activation, str) else 'fused'}"
        ) + "".join(f", {name}={value}" for name, value, default in options if value != default)


class DenseExperts(Experts):
    """`Experts` that are called as Llama 4's are."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """Takes [E * T, H]: for each expert every token, times its routing weight.

        That weight is 0 for the experts that a token has not chosen, and so is the result. Those rows are passed over.
        """
        check_floats("hidden_states", hidden_states)
        return super().forward(*routed_rows(hidden_states.reshape(-1, self.hidden_size), self.num_experts))


def routed_rows(x: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The arguments of `Experts` from that of Llama 4's `count` experts. A row of zeros has the expert -1."""
    x = x.reshape(count, -1, x.shape[-1])
    experts = torch.arange(count, dtype=torch.int32, device=x.device)
    index = torch.where(x.any(-1), experts[:, None], -1).view(-1, 1)
    return x.flatten(0, 1), index, x.new_ones(index.shape)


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


def become(module: Any, layer: Experts) -> None:
    """Turns the module into an `Experts`. It stays the same object, so its hooks and every reference to it hold."""
    _exchange(module, _attributes(layer))
    change_class(module, type(layer))


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    """All but its hooks and its mode."""
    contents = {"_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"}
    kept = {*vars(torch.nn.Module()), "forward", "_old_forward", "_hf_hook", "_is_hf_initialized"} - contents
    return {name: value for name, value in vars(module).items() if name not in kept}


def _exchange(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
    for name in _attributes(module):
        del vars(module)[name]
    vars(module).update(attributes)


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
    layer = (DenseExperts if found.is_dense and kind is Experts else kind)(
        gate_up,
        down,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        input_format=input_format,
        hidden_format=hidden_format,
        activation=found.activation,
    )
    for name, held in ((found.first, gate_up), ("down_proj", down)):
        setattr(layer, name, in_place_of(getattr(found.module, name), held, found.arrangement(name)))
    layer.is_transposed, layer._interleaved = found.arrangement(found.first)
    original = copy.copy(found.module)
    if isinstance(original, TrainableLayer):
        original._leave_training()
    contents = {"_parameters": {}, "_buffers": {}, "_modules": dict(original._modules)}
    layer._float_module = type(original), _attributes(original) | contents
    return layer
