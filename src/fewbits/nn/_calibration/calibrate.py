"""The steps of calibration, a few layers at a time in the order in which the model calls them."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import deterministic

from fewbits._formats import Format, has_global_scale
from fewbits._options import options
from fewbits._qtensor import Calibrated, QTensor
from fewbits.nn._calibration.batches import TOKENS, as_batches, check_causal, keyword_batches, sample
from fewbits.nn._calibration.experts import Routed, round_experts, routing
from fewbits.nn._calibration.moments import Moments, rounded
from fewbits.nn._calibration.replay import Replay, Seen
from fewbits.nn._calibration.rounding import takes_feedback
from fewbits.nn._calibration.staging import Batch, Fetch, Rounded, Stage, trim_heap
from fewbits.nn._calibration.tracing import Trace, rows_of
from fewbits.nn._convert.joined import for_group, input_groups, quantize_experts, quantize_group, shares_a_scale
from fewbits.nn._convert.survey import Survey, matrix_of, weight_groups
from fewbits.nn._layer import Input, layer_called, through_quantizing
from fewbits.nn._recipes import Recipe

_HEADROOM = 2  # of a static scale, above the largest input. Floating-point elements lose next to nothing by it


def calibrated(
    model: torch.nn.Module, found: Survey, recipe: Recipe, calibration: Any, seed: int, device: Any
) -> tuple[dict[str, list[QTensor]], dict[str, list[Input]]]:
    """The weights by the names of their parameters, and the inputs by those of their layers. The model is unchanged."""
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise ValueError(f"seed is {seed!r}; it must be an integer from 0 to 2**63 - 1")
    if is_sampled := isinstance(calibration, str) and calibration == "sampled":
        check_causal(model, "it cannot sample text, so calibration must be batches")
    batches = [] if is_sampled else as_batches(model, calibration)
    if not found.linear and not found.experts:
        raise ValueError("the model is quantized already; calibration needs the original")
    devices = [each.device for each in model.parameters() if not each.is_meta] or [torch.device("cpu")]
    place = max(devices, key=lambda each: each.type != "cpu") if device is None else torch.device(device)
    if place.type not in TOKENS:
        raise ValueError(f"device is {place}; it must be the CPU or a GPU")
    done: dict[str, Rounded] = {}
    with Calibration(model, found, recipe, place) as job:
        batches = batches or as_batches(model, keyword_batches(job.sample(TOKENS[place.type], seed), place))
        job.run(batches, seed, done)
    ready = {f"{name}.weight": done[name].weights for name in found.linear}
    for name, experts in found.experts.items():
        ready |= {f"{name}.{experts.first}": done[name].weights[:-1], f"{name}.down_proj": done[name].weights[-1:]}
    return ready, {name: each.inputs for name, each in done.items()}


def is_static(recipe: Recipe) -> bool:
    """Whether calibration fixes the scale of the activations: NVFP4's global one, or FP8's for the tensor."""
    return recipe.activation is not None and shares_a_scale(recipe.activation)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, with the time left. It gives the function that advances it."""
    console = Console(stderr=True)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=3600
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda amount=1: bar.advance(task, amount)


class Calibration(ExitStack):
    """Inside it the model is staged. It is left as it was: the result is only returned."""

    def __init__(
        self, model: torch.nn.Module, found: Survey, recipe: Recipe, device: torch.device, fetch: Fetch = lambda _: None
    ) -> None:
        super().__init__()
        self.stage, self._found, self._recipe = Stage(model, found, device, fetch), found, recipe
        weights = {name: next(each.parameters()) for name, each in self.stage.layers.items()}
        self._dtypes = {name: each.dtype for name, each in weights.items()}
        self._homes = {name: torch.device("cpu") if each.is_meta else each.device for name, each in weights.items()}
        parts = found.by_recipe(recipe)
        self._recipes = {name: own for part, own in parts for name in (*part.linear, *part.experts)}
        groups = [group for part, own in parts for group in weight_groups(model, part, own.weight)]
        self._sharing = {name: group for group in groups for names in group for name in names}  # a scale
        self._tied = {name: names for group in groups for names in group for name in names}
        widths = {name: matrix_of(layer).shape[1] for name, layer in parts[0][0].linear.items()}
        self._joined = {name: group for group in input_groups(model, widths) for name in group}

    def __enter__(self) -> "Calibration":
        with ExitStack() as stack:
            for each in (torch.inference_mode(False), torch.no_grad(), options(batch_invariant=False)):
                stack.enter_context(each)
            stack.enter_context(torch.autocast(self.stage.device.type, enabled=False))
            # Without gradients, PyTorch's own encoder layers would not call their linear layers.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            if self.stage.device.type == "cuda":
                stack.enter_context(_deterministic())
            stack.enter_context(self.stage)
            self.push(stack.pop_all())
        return self

    def sample(self, tokens: int, seed: int) -> torch.Tensor:
        with progress("sampling text", tokens) as advance, self.stage.roomy(whole=True):
            return sample(self.stage, tokens, seed, advance)

    def run(self, batches: Sequence[Batch], seed: int, done: MutableMapping[str, Rounded]) -> None:
        """Puts every layer into `done`. What is there already must be from an earlier run of the very same."""
        with progress("weighing tokens", len(batches)) as advance, sdpa_kernel(self._attention()), self.stage.roomy():
            self._trace = trace = Trace(self.stage, self._found, batches, seed, advance)
        steps = self._steps()
        if not any(len(rows) for _, rows in trace.samples.values()):
            raise ValueError("the calibration batches are empty, or reach none of the layers to quantize")
        for name in self.stage.layers:
            if name not in done and not any(name in step for step in steps):
                done[name] = self._at_home(name, self.without_data(name)._replace(inputs=self._inputs(name)))
        sizes = [sum(each.numel() for name in step for each in self.stage.layers[name].parameters()) for step in steps]
        with progress("calibrating", sum(sizes)) as advance, Replay(self.stage, trace, batches, done) as replay:
            replay.pending &= {name for step in steps for name in step}
            for step, size in zip(steps, sizes, strict=True):
                seen = replay.inputs(step[0])
                if all(name in done for name in step):
                    for _ in seen:  # which takes both models past the blocks before it
                        pass
                else:
                    done.update({name: self._at_home(name, each) for name, each in self._round(step, seen).items()})
                replay.pending -= set(step)
                trim_heap()
                advance(size)

    def without_data(self, name: str, searching: bool = True) -> Rounded:
        """A layer as `convert` quantizes it alone or, unless `searching`, by each format's own rule."""
        recipe, dtype = self._recipes[name], self._dtypes[name]
        self.stage.load(name)
        if name in self._found.experts:
            *first, down = (each.to(dtype) for each in self._found.experts[name].weights())
            weights = [q for each in (first, [down]) for q in quantize_experts(each, recipe.weight, searching)]
            return Rounded(weights, [recipe.activation] * 2)
        group = [self._matrix(names[0]) for names in self._sharing[name]]
        (q,) = quantize_group([self._matrix(name).to(dtype)], recipe.weight, searching, beside=group)
        return Rounded([q], [recipe.activation])

    def _attention(self) -> list[SDPBackend]:
        """On a GPU the backward passes of the fused kernels sum in no fixed order."""
        return [SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (self.stage.device.type == "cpu")

    def _steps(self) -> list[list[str]]:
        """The layers that are rounded together, since they have one input. A tied weight has no one input."""
        steps: list[list[str]] = []
        for name in self._trace.order:
            if self._tied.get(name, [name])[1:] or not takes_feedback(self._recipes[name].weight):
                continue
            last = steps[-1][-1] if steps else None
            is_sibling = last in self._joined.get(name, ()) and self._trace.follows[name] == last
            if last is not None and is_sibling and all(each[name] == each[last] for each in self._trace.calls):
                steps[-1].append(name)
            else:
                steps.append([name])
        return steps

    def _matrix(self, name: str) -> torch.Tensor:
        self.stage.load(name)
        return matrix_of(self._found.linear[name])

    def _at_home(self, name: str, layer: Rounded) -> Rounded:
        return layer._replace(weights=[q.to(self._homes[name]) for q in layer.weights])

    def _inputs(self, name: str) -> list[Input]:
        """Servers join the projections of one input, so those share a static scale. It is a power of two.

        Zeros tell nothing of an input's size, and a scale from them would clip every later input.
        """
        format, count = self._recipes[name].activation, 1 + (name in self._found.experts)
        found = [self._trace.largest[each] for each in self._joined.get(name, [name]) if each in self._trace.largest]
        largest = torch.stack(found).amax(0) if found else torch.zeros(count)
        if format is None or not is_static(self._recipes[name]) or not largest.all():
            return [format] * count
        return [_static(format, amax * _HEADROOM) for amax in largest]

    def _round(self, step: list[str], seen: Iterator[tuple[int, Seen, Seen]]) -> dict[str, Rounded]:
        name, inputs = step[0], self._inputs(step[0])
        try:
            if name in self._found.experts:
                routed = self._routed(name, seen)
                self.stage.load(name)
                weights = round_experts(self._found.experts[name], routed, self._recipe, inputs, self._dtypes[name])
                return {name: Rounded(weights, inputs)}
            weights = self._round_linear(step, seen, inputs[0])
        except ValueError as error:
            raise ValueError(f"{layer_called(name)} cannot be calibrated: {error}") from error
        return {each: Rounded([q], inputs) for each, q in zip(step, weights, strict=True)}

    def _round_linear(self, step: list[str], seen: Iterator[tuple[int, Seen, Seen]], to: Input) -> list[QTensor]:
        like = [self.without_data(name).weights[0] for name in step]
        moments = Moments(torch.cat([self._matrix(name) for name in step]))
        residual = None if step[1:] else self._trace.residuals.get(step[0])
        for number, ours, theirs in seen:
            for place, (x, original) in enumerate(_paired(ours, theirs)):
                owed, rows = None, rows_of(original[0]).float()
                if residual and ours.residual is not None and theirs.residual is not None and x is not original:
                    owed = rows_of(theirs.residual.float() - ours.residual) / residual.factor
                    owed = owed.nan_to_num(0.0, 0.0, 0.0) if len(owed) == len(rows) else None
                if len(rows):
                    importance = sum(self._importance(name, number, place, len(rows)) for name in step)
                    moments.add(through_quantizing(_matching(rows_of(x[0]), rows), to), rows, importance, owed)  # type: ignore[arg-type]
        return rounded([moments], like, self._dtypes[step[0]], [self._trace.couplings.pop(name) for name in step])

    def _routed(self, name: str, seen: Iterator[tuple[int, Seen, Seen]]) -> Routed:
        parts: dict[int, list[torch.Tensor]] = defaultdict(list)
        for number, ours, theirs in seen:
            for place, (call, original) in enumerate(_paired(ours, theirs)):
                (x, index, shares), rows = routing(self._found.experts[name], call), rows_of(original[0])
                importance = self._importance(name, number, place, len(rows))[:, None] * shares.abs().nan_to_num(0.0)
                taken = (index >= 0).any(1).nonzero()[:, 0]
                for field, each in enumerate((_matching(x, rows), rows, index, importance)):
                    parts[field].append(each[taken])
        return Routed(*(torch.cat(parts.pop(field)) for field in range(4)))

    def _importance(self, name: str, number: int, place: int, rows: int) -> torch.Tensor:
        """In the first pass a router may have rounded otherwise, and sent a layer other tokens."""
        found = self._trace.importance[name][number][place]
        return found if len(found) == rows else found.new_ones(rows)


def _paired(ours: Seen, theirs: Seen) -> Iterator[tuple[Any, Any]]:
    """The two models' arguments in each call. Where a router has sent them other tokens, the original's serve twice."""
    for place, original in enumerate(theirs.calls):
        is_alike = len(ours.calls) == len(theirs.calls) and ours.calls[place][0].shape == original[0].shape
        yield ours.calls[place] if is_alike else original, original


def _matching(x: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """With the original's rows for those that are not finite, or so far from them that they are of other tokens."""
    is_near = (x.float() - original).norm(dim=1) <= original.float().norm(dim=1)
    return x.to(original.dtype).where(is_near[:, None], original)


def _static(format: Format, amax: torch.Tensor) -> Calibrated:
    exact: Any = for_group(format, amax)
    if has_global_scale(format):
        return Calibrated(format, global_scale=float(exact.global_scale))
    return Calibrated(format, scale=2.0 ** math.ceil(math.log2(float(exact.scale))))


@contextmanager
def _deterministic() -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    fills = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=True)
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[dD]eterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
        deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
