"""All that a trace of a model depends on, read at each `generate`, and the twin of the model that is traced.

A trace and its CUDA graph copy no weight and keep none alive. They know a tensor by its place in `Snapshot.tensors`.
"""

import copy
import sys
import weakref
from functools import cache, partial
from itertools import chain
from operator import attrgetter, call, itemgetter
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from transformers import PreTrainedConfig

from fewbits._compat import forward_hooks, has_global_forward_hooks
from fewbits._formats import Format
from fewbits._qtensor import Wrapper
from fewbits.integrations._attention import NAME, WITHOUT_SOFTCAP

_SIMPLE = frozenset([type(None), bool, int, float, str, torch.dtype, torch.device, Format])
_CONTAINERS = (list, tuple, set, frozenset)
# Every module's own, and those of a model that its forward pass does not read.
_UNREAD = {*vars(torch.nn.Module()), "generation_config", "hf_quantizer", "_fewbits_origin", "_fewbits_folders"}
_REPLACED_CALLS = ("forward", "_compiled_call_impl")
_DEEPEST = 6
_TABLES = itemgetter("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_LAYOUT = attrgetter("shape", "dtype", "is_cuda")
_WATCHED = (torch.Tensor, FunctionType, partial, PreTrainedConfig)
_SERVED = (
    None,
    NAME,
    WITHOUT_SOFTCAP,
    "eager",
    "sdpa",
    "flex_attention",
    *(f"flash_attention_{version}" for version in (2, 3, 4)),
)


class Snapshot:
    """Attributes:
    description: What the model's Python may branch on. It holds no module and no tensor.
    tensors: The plain tensors of all the modules, each once.
    refusal: Why no trace could stand for the model, if that shows already.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.description: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.refusal = "a forward hook is registered for all modules" if has_global_forward_hooks() else None
        self.modules: list[torch.nn.Module] = []
        self.wrappers: list[Wrapper] = []
        self.containers: list[Any] = []  # the dicts, lists and namespaces that it read besides
        self._numbers: dict[int, int] = {}  # of all that has been described, by id
        classes: dict[type, None] = {}
        self._module(model, classes)
        self._code(classes)

    def _module(self, module: Any, classes: dict[type, None]) -> None:
        own, add, kind = vars(module), self.description.append, type(module)
        if self._has_met(module):
            return
        classes[kind] = None
        self.modules.append(module)
        add(kind)
        if own["training"] or own["_forward_hooks"] or own["_forward_pre_hooks"]:
            self._check_calls(module)
        for name in own.keys() - _UNREAD:
            add(name)
            if type(value := own[name]) in _SIMPLE:
                add(value)
                continue
            if name in _REPLACED_CALLS:
                self.refusal = f"the forward of a {kind.__name__} is replaced, as by accelerate or torch.compile"
            self._value(value, 0)
        for tensors in (own["_parameters"], own["_buffers"]):
            for name, tensor in tensors.items():
                add(name)
                self._tensor(tensor) if tensor is not None else add(None)
        add(tuple(own["_modules"]))
        for child in own["_modules"].values():
            self._module(child, classes) if child is not None else add(None)

    def _check_calls(self, module: torch.nn.Module) -> None:
        """transformers' own hooks do nothing unless hidden states or attentions are asked for."""
        self.description.append(module.training)
        hooks = [each for each in forward_hooks(module) if "output_capturing" not in getattr(each, "__module__", "")]
        if hooks:
            self.refusal = f"a {type(module).__name__} has a forward hook, which must run at every step"

    def _has_met(self, value: Any) -> bool:
        if (number := self._numbers.get(id(value))) is None:
            self._numbers[id(value)] = len(self._numbers)
            return False
        self.description.append(number)
        return True

    def _tensor(self, tensor: Any) -> None:
        if self._has_met(tensor):
            return
        if type(tensor) is torch.nn.Parameter or type(tensor) is torch.Tensor:
            self.tensors.append(tensor)
            self.description.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()))
        elif isinstance(tensor, Wrapper):
            self.wrappers.append(tensor)
            self.description.append((tensor.dtype, tensor._description, tensor._arrangement, tensor._is_whole))
            for q in tensor._pieces:
                for part in (q.data, q.scale, q.zero_point, q.global_scale):
                    if part is not None:
                        self._tensor(part)
        else:
            self.refusal = f"it holds a {type(tensor).__name__}"

    def _value(self, value: Any, depth: int) -> None:
        add = self.description.append
        if type(value) in _SIMPLE:
            add(value)
        elif isinstance(value, torch.Tensor):
            self._tensor(value)
        elif isinstance(value, MethodType):  # a new object at every lookup
            add((id(value.__func__), id(value.__self__)))
        elif isinstance(value, FunctionType | type):
            add(weakref.ref(value))
        elif depth == _DEEPEST or isinstance(value, torch.nn.Module | ModuleType | partial):
            add(id(value))
        elif isinstance(value, (dict, *_CONTAINERS)):
            self.containers.append(value.values() if isinstance(value, dict) else value)
            add(tuple(map(str, value)) if isinstance(value, dict) else len(value))
            for each in value.values() if isinstance(value, dict) else value:
                add(each) if type(each) in _SIMPLE else self._value(each, depth + 1)
        elif not hasattr(value, "__dict__"):
            add(id(value))
        elif not self._has_met(value):
            add(type(value))
            self._value(vars(value), depth + 1)
            if isinstance(value, PreTrainedConfig) and (name := value._attn_implementation) not in _SERVED:
                self.refusal = f"its attention is {name!r}"

    def _code(self, classes: dict[type, None]) -> None:
        """A method or a global that is patched changes the model too."""
        bases = {base: None for kind in classes for base in kind.__mro__ if not base.__module__.startswith("fewbits")}
        files = {base.__module__: None for base in bases if "forward" in vars(base)}
        for space in (*bases, *filter(None, map(sys.modules.get, files))):
            self.containers.append(values := vars(space).values())
            self.description.append([v if type(v) in _SIMPLE else weakref.ref(v) for v in values if type(v) in _CODE])


_CODE = _SIMPLE | {FunctionType}


class Watch:
    """Tells whether a snapshot still holds, in a tenth of the time that a new one takes.

    It compares the `id` of all that the snapshot read. An `id` stands for one object while that lives, so numbers and
    strings are kept alive, and the end of anything else counts as a change.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.refusal, self._containers, self._ended = snapshot.refusal, snapshot.containers, list[Any]()
        parts = {id(part) for each in snapshot.wrappers for q in each._pieces for part in vars(q).values()}
        loose = [each for each in snapshot.tensors if id(each) not in parts]  # whose layouts can change in place
        objects = snapshot.modules, snapshot.wrappers, loose, snapshot.tensors
        self._objects: list[Any] = [[weakref.ref(each, self._ended.append) for each in kind] for kind in objects]
        self._addresses = list(map(torch.Tensor.data_ptr, loose))
        self._getters = [_getter(*sorted(vars(each).keys() - _UNREAD)) for each in snapshot.modules]
        values, self._layouts = self._read(*objects[:3])
        self._ids, self._kept = list(map(id, values)), [each for each in values if type(each) in _SIMPLE]
        self._kept += [weakref.ref(each, self._ended.append) for each in values if isinstance(each, _WATCHED)]

    def _read(self, modules: list[Any], wrappers: list[Any], loose: list[Any]) -> tuple[list[Any], list[Any]]:
        """What is compared by `id`, and what by value. It is all done by built-in functions, for their speed."""
        owns: list[Any] = list(map(vars, modules))
        tables: list[Any] = list(chain.from_iterable(map(_TABLES, owns)))
        values = chain(map(call, self._getters, owns), map(dict.values, filter(None, tables)), self._containers)
        layouts = [*map(type, modules), *map(len, owns), *map(len, tables), has_global_forward_hooks()]
        layouts += [*map(_LAYOUT, loose), *map(torch.Tensor.stride, loose), *map(attrgetter("dtype"), wrappers)]
        return [*chain.from_iterable(values), *map(attrgetter("_pieces"), wrappers)], layouts

    def alive(self) -> list[torch.Tensor] | None:
        """The snapshot's tensors, if they all still have their memory."""
        loose, tensors = [list(map(call, kind)) for kind in self._objects[2:]]
        return None if self._ended or list(map(torch.Tensor.data_ptr, loose)) != self._addresses else tensors  # type: ignore[return-value, arg-type]

    def tensors(self) -> list[torch.Tensor] | None:
        """The snapshot's, unless anything has changed."""
        objects = [list(map(call, kind)) for kind in self._objects[:3]]
        if self._ended:
            return None
        try:
            values, layouts = self._read(*objects)
        except KeyError:  # an attribute has been deleted
            return None
        return self.alive() if layouts == self._layouts and list(map(id, values)) == self._ids else None


@cache
def _getter(*names: str) -> Any:
    """It gives a tuple, since it has at least two names."""
    return itemgetter("training", "training", *names)


def twin_of(model: torch.nn.Module) -> Any:
    """The same tensors in modules and configs of its own, with our attention. Other threads may be using the model."""
    twins: dict[int, Any] = {}

    def twin(value: Any) -> Any:
        own: Any
        if isinstance(value, dict | list):
            own = copy.copy(value)
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                own[key] = twin(each)
            return own
        if not isinstance(value, torch.nn.Module | PreTrainedConfig):
            return value
        if id(value) not in twins:
            own = twins[id(value)] = object.__new__(type(value))
            vars(own).update({name: twin(each) if _may_hold(each) else each for name, each in vars(value).items()})
            if isinstance(value, PreTrainedConfig):
                is_sdpa = value._attn_implementation == "sdpa"
                vars(own)["_attn_implementation_internal"] = WITHOUT_SOFTCAP if is_sdpa else NAME
        return twins[id(value)]

    return twin(model)


def _may_hold(value: Any) -> bool:
    return type(value) in (dict, list) or isinstance(value, torch.nn.Module | PreTrainedConfig)
