"""Every private name of PyTorch, Dynamo and Triton that we use, so that a new release is checked in one place.

Dynamo and Triton are slow to import, and are imported by the functions that need them. What Gluon spells differently
from one release to the next is in `_kernels/gluon`, which no unknown release gets to.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode", "pytree", "return_and_correct_aliasing"]

# PyTorch. Those on the path of every call are aliases, which cost nothing.

# Whether `clamp` has the whole gradient of a value at its bound. From 2.14 such a value gets none where the bound is a
# number, and half where it is a tensor.
CLAMP_PASSES_AT_BOUNDS = torch.__version__ < "2.14.0.dev0"
LIBRARY_FILE = torch._C.__file__
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
count_dispatch_modes = torch._C._len_torch_dispatch_stack
in_functorch_transform = torch._C._are_functorch_transforms_active
in_jit_trace = torch._C._is_tracing
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
assert_async = torch._assert_async
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
unsafe_view = torch.ops.aten._unsafe_view
aten_cast, aten_softmax = torch.ops.aten._to_copy.default, torch.ops.aten._softmax.default
without_dispatch_modes = torch._C._DisableTorchDispatch


def abandon_capture(device: int, pool: Any) -> None:
    """After a capture has failed, the allocator may still take it to be under way, and `empty_cache` would raise."""
    with suppress(RuntimeError):  # where `capture_end` has seen to it
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def schema_of(operator: OpOverload) -> Any:
    return operator._schema


def is_traced_tensor(kind: type) -> bool:
    """Whether it is one of the classes that a compiler puts in the place of plain tensors."""
    return kind.__module__.startswith("torch._subclasses")


def fake_tensors() -> tuple[Any, Any]:
    """A new mode, in which operators work out only their results' layouts, and the class of its tensors."""
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

    return FakeTensorMode(allow_fallback_kernels=False), FakeTensor


def another_fake(fake: Any, meta: torch.Tensor) -> torch.Tensor:
    """A new tensor like one that was made from `meta`, in a tenth of the time."""
    with without_dispatch_modes():
        other = torch.Tensor._make_subclass(
            type(fake), meta, dispatch_device=True, device_for_backend_keys=fake.fake_device
        )
    vars(other).update(vars(fake))
    return other


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_forward_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def local_part(tensor: Any) -> Any:
    """A DTensor's own part, which unlike that of `to_local` is no view. None for any other tensor."""
    return getattr(tensor, "_local_tensor", None)


def load_pre_hooks(module: torch.nn.Module) -> dict[int, Any]:
    """The functions that `register_load_state_dict_pre_hook` was given, by number."""
    return {number: getattr(each, "hook", each) for number, each in module._load_state_dict_pre_hooks.items()}


def remove_load_pre_hook(module: torch.nn.Module, number: int) -> None:
    """A handle would not survive a copy of the module."""
    del module._load_state_dict_pre_hooks[number]


# Dynamo


# Not None after a graph break, when Dynamo is still watching and would try to compile whatever is called.
dynamo_callback: Any = torch._C._dynamo.eval_frame.get_eval_frame_callback  # type: ignore[attr-defined]


def mark_constant_result(function: Callable[..., Any]) -> None:
    """`assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def mark_static_address(tensor: torch.Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)


def dynamo_comptime() -> Any:
    """What calls a function with the context of a `DynamoFrame`, at compile time. None if this Dynamo lacks either."""
    try:
        from torch._dynamo.comptime import ComptimeContext, comptime
        from torch._dynamo.variables import ConstantVariable, NestedUserFunctionVariable  # noqa: F401
        from torch._dynamo.variables.builder import wrap_fx_proxy  # noqa: F401
    except ImportError:
        return None
    return comptime if hasattr(ComptimeContext, "_i_will_not_complain_if_bc_breaks_InstructionTranslator") else None


class DynamoFrame:
    """The locals of the function that Dynamo is compiling."""

    def __init__(self, context: Any) -> None:
        self._context, self._frame = context, context._i_will_not_complain_if_bc_breaks_InstructionTranslator()

    def has(self, name: str) -> bool:
        return name in self._frame.symbolic_locals

    def proxy(self, name: str) -> Any:
        return self._context.get_local(name).as_proxy()

    def constant(self, name: str) -> Any:
        return self._context.get_local(name).as_python_constant()

    def count_defaults(self, name: str) -> int:
        """Of a function. Dynamo 2.13 cannot read them from one that it saw being made, or from one of PyTorch's."""
        from torch._dynamo.variables import NestedUserFunctionVariable

        function = self._frame.symbolic_locals[name].realize()
        if isinstance(function, NestedUserFunctionVariable):
            return len(function.defaults.unpack_var_sequence(self._frame)) if function.defaults else 0
        return len(function.as_python_constant().__defaults__ or ())

    def append(self, name: str, value: Any) -> None:
        """To a list: a constant, or the tensor of a node of the graph."""
        from torch._dynamo.variables import ConstantVariable
        from torch._dynamo.variables.builder import wrap_fx_proxy

        frame = self._frame
        if isinstance(value, torch.fx.Node):
            proxy = torch.fx.Proxy(value, frame.output.current_tracer)
            variable = wrap_fx_proxy(frame, frame.output.create_proxy("call_method", "view_as", (proxy, proxy), {}))
        else:
            variable = ConstantVariable.create(value)
        frame.symbolic_locals[name].call_method(frame, "append", [variable], {})


# Triton

KNOWN_TRITONS = ("3.6", "3.7", "3.8", "3.9")


@cache
def is_known_triton() -> bool:
    """Whether its Gluon, its PTX and its calling convention are ones that we have tested. If not, this says so once."""
    import triton

    if ".".join(triton.__version__.split(".")[:2]) in KNOWN_TRITONS:
        return True
    warnings.warn(
        f"fewbits knows Triton {KNOWN_TRITONS[0]} to {KNOWN_TRITONS[-1]}, and this is {triton.__version__}. It uses "
        "its portable kernels and Triton's own launcher, which are slower",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def triton_driver() -> Any:
    import triton

    return triton.runtime.driver.active


def set_source_key(kernel: Any, mark: str, more: Callable[[], str]) -> None:
    """Replaces the key under which Triton keeps a kernel's code on disk, unless that has the mark already."""
    if mark not in (kernel.hash or ""):
        kernel.hash = f"{kernel.fn.__module__}.{kernel.fn.__qualname__} {mark} {more()}"


def source_file(compiled: Any) -> str | None:
    """Where the kernel's function is now. None for one that was compiled from a file of IR."""
    return compiled.src.fn.fn.__code__.co_filename if hasattr(compiled.src, "fn") else None


def triton_launcher(compiled: Any, num_ctas: int) -> Callable[[int, Sequence[Any]], None]:
    """It takes a stream and the arguments. On a known release it leaves out the hooks, and their host time."""
    if not is_known_triton():
        launch = compiled[num_ctas, 1, 1]
        return lambda stream, arguments: launch(*arguments, stream=stream)
    run = compiled.run  # which loads the function
    head = compiled.function, compiled.packed_metadata, None, None, None
    return lambda stream, arguments: run(num_ctas, 1, 1, stream, *head, *arguments)


def kernel_parameters(compiled: Any, arguments: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """What a kernel takes, in order: each value, with Triton's description of it if it is a tensor descriptor."""
    maps = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())

    def flattened(kind: Any, value: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(kind, tuple):
            for each in zip(kind, value, strict=True):
                yield from flattened(*each)
        elif kind.startswith("tensordesc"):
            yield value, next(maps)
            yield from ((each, None) for each in (*value.shape, *value.strides))
        elif kind != "constexpr":
            yield value, None

    yield from flattened(tuple(compiled.src.signature.values()), arguments)
    yield from [(0, None)] * 2  # Triton's own scratch memory, which none of our kernels has


def load_function(compiled: Any, shared: int, device: int) -> int:
    """Its `CUfunction`, with that many bytes of shared memory."""
    return triton_driver().utils.load_binary(compiled.name, compiled.kernel, shared, device)[1]
