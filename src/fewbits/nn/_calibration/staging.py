"""Running a model on one device with a few blocks there at a time, as it is or with some layers quantized.

Whatever is done to the model is undone on leaving.
"""

import copy
import ctypes
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from fewbits._checks import FLOATS
from fewbits._compat import pytree
from fewbits._qtensor import QTensor
from fewbits.nn._calibration.products import linear
from fewbits.nn._convert.survey import Survey
from fewbits.nn._embedding import adopt_matrix
from fewbits.nn._experts.layer import experts_like
from fewbits.nn._interop.offloading import fetched
from fewbits.nn._layer import Input
from fewbits.nn._weight.tensor import Weight

_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)
_SPARE_BYTES = 5 * 2**30  # of a GPU, for a batch's activations and logits

Batch = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of one call of the model
Fetch = Callable[[str], torch.Tensor | None]  # a parameter by its name, unless the model holds it itself


class Rounded(NamedTuple):
    """A layer's quantized weights, and what its inputs are quantized to. Of experts, down comes last in both."""

    weights: list[QTensor]
    inputs: list[Input]


@contextmanager
def wrapped(module: torch.nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """The wrapper is given the present `forward`, and then its arguments."""
    before = vars(module).get("forward")
    vars(module)["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        vars(module).pop("forward")
        vars(module).update({} if before is None else {"forward": before})


class Stage(ExitStack):
    """A block is a child of an outermost list of modules that holds any of the layers. The rest is always loaded.

    Attributes:
        blocks: The name of each block, and that of its list.
    """

    def __init__(self, model: torch.nn.Module, found: Survey, device: torch.device, fetch: Fetch) -> None:
        super().__init__()
        self.model, self.device, self._room, self._found, self._fetch = model, device, 2, found, fetch
        self.modules = dict(model.named_modules())
        self.layers = {
            name: each for name, each in self.modules.items() if name in found.linear or name in found.experts
        }
        self.blocks: dict[str, str] = {}
        for name in self.layers:
            lists = (each for each in lineage(name)[:-1] if isinstance(self.modules[each], _LISTS))
            if (outermost := next(lists, None)) is not None:
                children = (f"{outermost}.{child}".lstrip(".") for child, _ in self.modules[outermost].named_children())
                self.blocks |= {child: outermost for child in children if child in self.modules}
        self._members: dict[str | None, list[str]] = defaultdict(list)
        for name in self.modules:
            self._members[self.block_of(name)].append(name)
        self._loaded: OrderedDict[str | None, ExitStack] = OrderedDict()
        self._quantized: Mapping[str, Rounded] = {}
        self._twins: dict[str, Any] = {}
        self.moves = False  # whether loading has had to copy anything

    def block_of(self, name: str) -> str | None:
        return next((each for each in lineage(name) if each in self.blocks), None)

    def __enter__(self) -> "Stage":
        with ExitStack() as stack:
            for name, module in self.modules.items():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                own = module._old_forward if "_hf_hook" in vars(module) else module.forward
                if "_hf_hook" in vars(module):  # accelerate would fetch the weights for every call
                    stack.enter_context(wrapped(module, partial(_instead, own)))
                if self.device.type == "cpu" and getattr(own, "__func__", None) is torch.nn.Linear.forward:
                    stack.enter_context(wrapped(module, partial(linear, module)))
                if name in self.layers:
                    stack.enter_context(wrapped(module, partial(self._call_layer, name)))
                if name in self.blocks:
                    stack.enter_context(wrapped(module, partial(self._call_block, name)))
            stack.callback(self._unload, 0)
            self._load(None)
            self.push(stack.pop_all())
        return self

    def run(self, batch: Batch, quantized: Mapping[str, Rounded] | None = None) -> Any:
        """With the layers that are in `quantized` as they will be."""
        self._quantized = {} if quantized is None else quantized
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda each: self.placed(each).clone(), batch)
        try:
            with self._as_quantized(None):
                return self.model(*args, **kwargs)
        finally:
            self._quantized = {}

    def placed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Few CPUs multiply 16-bit floats quickly, and no gradient passes a tensor that was made in inference mode."""
        if isinstance(tensor, Weight):
            return tensor.to(self.device, tensor.dtype)
        widened = self.device.type == "cpu" and tensor.dtype in FLOATS
        return tensor.to(self.device, torch.float32 if widened else tensor.dtype, copy=tensor.is_inference())

    def stored(self, name: str, own: str) -> torch.Tensor:
        """A tensor of a module that is not loaded."""
        module = self.modules[name]
        if (tensor := self._fetch(f"{name}.{own}".lstrip("."))) is None:
            tensor = fetched(module, own) if getattr(module, own).is_meta else getattr(module, own)
        if tensor.is_meta:
            raise ValueError(f"{name}.{own} is on the meta device; calibration needs the model's weights")
        return tensor

    def load(self, name: str) -> None:
        """Gives a module its tensors."""
        if (block := self.block_of(name)) in self._loaded:
            self._loaded.move_to_end(block)
        else:
            self._unload(self._room)
            self._load(block)

    @contextmanager
    def roomy(self, whole: bool = False) -> Iterator[None]:
        """For passes through all blocks. As many stay loaded as a GPU has room for, or with `whole` all."""
        before = self._room
        if whole:
            self._room = len(self.blocks) + 1
        elif self.device.type == "cuda" and self.blocks:
            size = max(sum(each.nbytes for each in self.modules[name].parameters()) for name in self.blocks)
            cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            self._room = max((torch.cuda.mem_get_info(self.device)[0] + cached - _SPARE_BYTES) // max(size, 1), before)
        try:
            yield
        finally:
            self._room = before
            self._unload(before)

    def forget(self, names: Collection[str] | None = None) -> None:
        """Drops the quantized layers that were built for these names, or for all."""
        self._twins = {name: each for name, each in self._twins.items() if names is not None and name not in names}

    def _load(self, block: str | None) -> None:
        stack = self._loaded[block] = ExitStack()
        stack.callback(self.forget, set(self._members[block]))
        shared: dict[int, torch.Tensor] = {}
        for name in self._members[block]:
            held: Any
            for held in (self.modules[name]._parameters, self.modules[name]._buffers):
                for own, old in held.items():
                    if old is not None:
                        new = shared[id(old)] if id(old) in shared else self.placed(self.stored(name, own))
                        stack.callback(held.__setitem__, own, old)
                        self.moves |= new is not old
                        held[own] = shared[id(old)] = new

    def _unload(self, room: int) -> None:
        """Until there is room for one more block. With none, the rest of the model goes too."""
        blocks = [each for each in self._loaded if each is not None]
        for block in blocks[: max(len(blocks) + 1 - room, 0)] + ([] if room else [None]):
            self._loaded.pop(block, ExitStack()).close()

    def _call_block(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.load(name)
        with self._as_quantized(name):
            return forward(*args, **kwargs)

    def _call_layer(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.load(name)
        if name not in self._quantized:
            return forward(*args, **kwargs)
        twin = self._twin(name)
        return type(twin).forward(twin, *args, **kwargs)

    @contextmanager
    def _as_quantized(self, block: str | None) -> Iterator[None]:
        """For the modules that read a layer's weight, and do not call it."""
        names = [name for name in self._members[block] if name in self._found.linear and name in self._quantized]
        with ExitStack() as stack:
            for name in names:
                held, weight = self.modules[name]._parameters, self._twin(name).weight
                stack.callback(held.__setitem__, "weight", held["weight"])
                held["weight"] = weight
            yield

    def _twin(self, name: str) -> Any:
        if name not in self._twins:
            weights, inputs = self._quantized[name]
            weights = [q.to(self.device) for q in weights]
            if name in self._found.experts:
                twin: Any = experts_like(self._found.experts[name], weights, inputs[0], inputs[1])
            else:
                twin = copy.copy(self.modules[name])
                for key in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
                    vars(twin)[key] = copy.copy(vars(twin)[key])
                adopt_matrix(twin, weights[0], inputs[0])
            self._twins[name] = twin
        return self._twins[name]


def lineage(name: str) -> list[str]:
    """The names from the root down to this one."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts) + 1)]


def trim_heap() -> None:
    """glibc keeps the holes that freed matrices leave between held ones, which can be several times what is held."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _instead(function: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
