"""Settings that steer the choice of kernel, per thread like `torch.no_grad`."""

import threading
from typing import NamedTuple

from fewbits._checks import check_choice, check_flag

BACKENDS = ("hopper", "portable", "cpu", "reference")
PDL_MODES = ("safe", "eager", "off")


class Settings(NamedTuple):
    backend: str | None = None
    pdl: str = "safe"
    batch_invariant: bool = False
    processors: int | None = None

    @staticmethod
    def parse(text: str) -> "Settings":
        # A nested context appends its pairs, so the last of a name wins.
        pairs = dict(pair.split("=") for pair in text.split())
        processors = int(pairs["processors"]) if "processors" in pairs else None
        invariant = pairs.get("batch_invariant") == "True"
        return Settings(pairs.get("backend"), pairs.get("pdl", "safe"), invariant, processors)


class _State(threading.local):
    # Text in a thread-local, because Dynamo can guard on that and pass it to an operator. It cannot
    # read a ContextVar.
    def __init__(self) -> None:
        self.text = ""
        self.outer: tuple[str, ...] = ()


state = _State()


class options:
    """A context manager that steers the operations called inside it, in this thread.

    An argument left at None keeps the value of the enclosing context.

    Args:
        backend: "hopper", "portable", "cpu" or "reference" (plain PyTorch, slow). By default the
            tensors' device decides.
        pdl: Programmatic dependent launch, on GPUs that have it. With "safe", the default, our kernels may start
            before their predecessor ends, and let a successor do so only where it is known to be ours. "eager"
            lets every successor start early, so each must wait as ours do. "off" does neither.
        batch_invariant: Whether a row's bits must not depend on the rows beside it. Products then never split K, and
            a computed scale that spans rows is refused.
        processors: The most multiprocessors that a GEMM on the Hopper backend occupies, which leaves
            the others to kernels on other streams.
    """

    __module__ = "fewbits"

    def __init__(
        self,
        backend: str | None = None,
        pdl: str | None = None,
        batch_invariant: bool | None = None,
        processors: int | None = None,
    ) -> None:
        self._text = ""
        if backend is not None:
            check_choice("backend", backend, BACKENDS)
            self._text += f"backend={backend} "
        if pdl is not None:
            check_choice("pdl", pdl, PDL_MODES)
            self._text += f"pdl={pdl} "
        if batch_invariant is not None:
            check_flag("batch_invariant", batch_invariant)
            self._text += f"batch_invariant={batch_invariant} "
        if processors is not None:
            if type(processors) is not int or processors < 1:
                raise ValueError(f"processors is {processors!r}; it must be a positive integer")
            self._text += f"processors={processors} "

    def __enter__(self) -> None:
        state.outer = (*state.outer, state.text)
        state.text = state.text + self._text

    def __exit__(self, *exception: object) -> None:
        state.text = state.outer[-1]
        state.outer = state.outer[:-1]


def restored(text: str) -> options:
    """The options that `state.text` once held. A backward pass runs outside them, and often in another thread."""
    context = options()
    context._text = text
    return context
