"""The one launcher.

A `Launch` is described by layouts alone, so it compiles without tensors or a GPU. Triton specialises it
once. After that a call only puts addresses into a list and hands it to the compiled kernel.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton

from fewbits._kernels.problems import Strided

_INTERPRETED = triton.knobs.runtime.interpret


@dataclass(frozen=True)
class Pointer:
    """The address of the call's tensor number `slot`, typed as `layout.dtype`. If that is empty, null."""

    slot: int
    layout: Strided

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    # Triton specialises a kernel on these two, as it would on a tensor's.
    def data_ptr(self) -> int:
        return 0 if self.layout.aligned else self.dtype.itemsize

    def ptr_range(self) -> int:
        return self.layout.span * self.dtype.itemsize


def pointer(slot: int, layout: Strided | None) -> Pointer | None:
    return None if layout is None else Pointer(slot, layout)


def as_bytes(layout: Strided) -> Strided:
    """FP8 data as uint8, which every target can load and store."""
    return layout._replace(dtype=torch.uint8)


class Constants:
    """A base for frozen dataclasses that are passed as one `constexpr`.

    Triton hands a kernel their fields as they are, and wants a `constexpr` in a shape or a static range.
    """

    def __post_init__(self) -> None:
        if not _INTERPRETED:
            self.__dict__.update({name: triton.language.constexpr(value) for name, value in self.__dict__.items()})


class Launch:
    """A kernel with its grid and arguments.

    Args:
        kernel: A Triton or Gluon kernel.
        programs: The size of its one-dimensional grid.
        arguments: Values by name. A `Pointer`, or a tensor descriptor based on one, is filled in at each call.
        options: Triton's compile options, such as `num_warps`.
    """

    def __init__(self, kernel: Any, programs: int, arguments: dict[str, Any], **options: Any) -> None:
        self.kernel, self.programs, self.options = kernel, programs, options
        self.arguments = [arguments[name] for name in kernel.arg_names]
        self._pointers = [
            (i, value.slot)
            for i, value in enumerate(self.arguments)
            if isinstance(value, Pointer) and value.layout.span
        ]
        self._template = [0 if isinstance(value, Pointer) else value for value in self.arguments]
        self._descriptors = [(i, value) for i, value in enumerate(self.arguments) if hasattr(value, "block_shape")]
        self._loaded: tuple[Any, ...] | None = None

    def compile(self) -> Any:
        """The kernel compiled for the current device of Triton's active driver."""
        return self.kernel.warmup(*self.arguments, grid=(self.programs,), **self.options)

    def __call__(self, *tensors: Any) -> None:
        if _INTERPRETED:
            self._interpret(tensors)
            return
        device = tensors[0].get_device()
        if device == torch._C._cuda_getDevice():
            self._launch(device, tensors)
        else:
            with torch.cuda.device(device):
                self._launch(device, tensors)

    def _launch(self, device: int, tensors: tuple[Any, ...]) -> None:
        if self._loaded is None:
            compiled = self.compile()
            self._loaded = compiled.run, compiled.function, compiled.packed_metadata, compiled
        run, function, metadata, _ = self._loaded
        arguments = self._template.copy()
        for i, slot in self._pointers:
            arguments[i] = tensors[slot].data_ptr()
        for i, template in self._descriptors:
            # The template has passed Triton's checks, which would take longer than the launch.
            arguments[i] = descriptor = object.__new__(type(template))
            descriptor.__dict__.update(template.__dict__, base=tensors[template.base.slot])
        stream = torch._C._cuda_getCurrentRawStream(device)
        run(self.programs, 1, 1, stream, function, metadata, None, None, None, *arguments)

    def _interpret(self, tensors: tuple[Any, ...]) -> None:
        arguments = [torch.empty(0, dtype=v.dtype) if isinstance(v, Pointer) else v for v in self.arguments]
        for i, slot in self._pointers:
            arguments[i] = tensors[slot].detach().view(arguments[i].dtype)
        self.kernel[(self.programs,)](*arguments)
