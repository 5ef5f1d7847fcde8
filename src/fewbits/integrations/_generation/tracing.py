"""Tracing one forward pass of `generate`, and checking that its graph may stand for all others of its shape."""

from functools import partial
from typing import Any, NamedTuple

import torch

from fewbits._compat import aten_cast
from fewbits._graph import Runner, Tracer, Untraceable, fuse_graph
from fewbits._graph.lift import ATTENTION, Recorded
from fewbits._graph.nodes import Graph, Layout, Node, aten, base_of, layout, shape_of
from fewbits._kernels.problems.attention import SLOTS
from fewbits.integrations._generation.cache import KV, MASK, CacheShape, TracedCache
from fewbits.integrations._generation.snapshot import Snapshot, twin_of
from fewbits.integrations._generation.user_code import undoing

# The keys of a step's own inputs. The model's tensors have their numbers, and other arguments their names.
TOKENS, POSITION_IDS, LAST = "input_ids", "position_ids", "logits_to_keep"
CACHE_NAMES = ("cache", "past_key_values")
CHANGES_ITSELF = "its forward pass changes its attributes"
_USUAL = {*CACHE_NAMES, "attention_mask", "use_cache", POSITION_IDS, LAST}


class StepShape(NamedTuple):
    """With the model's snapshot, all that a step's trace depends on."""

    cache: CacheShape
    tokens: int  # of each sequence. One is a decoding step, and more are a chunk of the prompt
    arguments: tuple[tuple[str, Any], ...]  # the names of the model's, and what matters of each


def cache_name(arguments: dict[str, Any]) -> str:
    return next((name for name in CACHE_NAMES if name in arguments), CACHE_NAMES[0])


def unusual(arguments: dict[str, Any]) -> dict[str, Any]:
    """Such as images."""
    given = {name: each for name, each in arguments.items() if name not in _USUAL and each is not None}
    return {
        name: each
        for name, each in given.items()
        if not isinstance(each, dict) or any(e is not None for e in each.values())
    }


def by_token(arguments: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Those with a column for each token, but for the mask. Each is [..., batch, tokens]."""
    names = [name for name in arguments if name == POSITION_IDS or name.endswith("token_type_ids")]
    return {name: arguments[name] for name in names if arguments[name] is not None}


def described(arguments: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    """A step must not read the other tensors, so only their names count."""
    kinds = {name: _plain(each) for name, each in unusual(arguments).items()}
    columns = {name: (each.shape[:-2], each.dtype) for name, each in by_token(arguments).items()}
    return tuple((kinds | columns | {LAST: LAST in arguments}).items())


def _plain(value: Any) -> Any:
    """Python's own values, with the class in the place of anything else."""
    if isinstance(value, list | tuple | dict):
        return tuple(map(_plain, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, int | float | str) else type(value)


def trace_step(model: Any, tensors: list[torch.Tensor], shape: StepShape, arguments: dict[str, Any]) -> Runner:
    """It gives the logits of each sequence's last token, which in a chunk is the one that `LAST` names."""
    twin, device = twin_of(model), model.device
    before, (batch, capacity, *_) = Snapshot(twin), shape.cache
    tracer = Tracer({id(tensor): number for number, tensor in enumerate(tensors)})

    def given(key: str, *size: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return tracer.input(key, Layout(torch.Size(), (), dtype, device).reshaped(*size))

    def step() -> torch.Tensor:
        cache, is_prompt = TracedCache(tracer, shape.cache, arguments[cache_name(arguments)], device), shape.tokens > 1
        named = arguments | {cache_name(arguments): cache}
        named["attention_mask"] = given(MASK, batch, capacity, dtype=torch.bool) if shape.cache.masked else None
        for name, each in by_token(arguments).items():
            named[name] = given(name, *each.shape[:-2], batch, shape.tokens, dtype=each.dtype)
        if LAST in arguments:
            named[LAST] = given(LAST, 1) if is_prompt else 1
        # Code that looks at the length of the text sees the most that it can be.
        text = given(TOKENS, batch, shape.tokens).expand(-1, shape.tokens if is_prompt else capacity)
        options = {"next_sequence_length": shape.tokens, "is_first_iteration": is_prompt}
        logits = twin(**twin.prepare_inputs_for_generation(text, **options, **named), return_dict=True).logits
        cache.check_states()
        if logits.ndim != 3 or logits.shape[:2] != (batch, 1):
            raise Untraceable(f"its logits have shape {tuple(logits.shape)}")
        return logits[:, 0]

    undo = undoing(before.containers)
    try:
        graph = tracer.trace(step)
        if Snapshot(twin).description != before.description:
            raise Untraceable(CHANGES_ITSELF)
    finally:
        undo()
    fuse_graph(graph, has_steady_inputs=True, check=partial(_check, shape, device))
    runner = Runner(graph)
    if runner.is_random:
        raise Untraceable("it draws random numbers, as dropout does in training")
    return runner


def _check(shape: StepShape, device: torch.device, graph: Graph) -> None:
    """The cache and its mask are longer than the text, so only attention that knows of that may read them."""
    _check_writes(graph)
    if shape.tokens > 1:
        _check_positions(graph, shape.tokens)
    sources: dict[Node, set[Any]] = {}
    for node in graph.nodes:
        key = node.meta.get("key")
        own = {key[:2] if key != MASK else key} if key == MASK or (isinstance(key, tuple) and key[0] == KV) else set()
        sources[node] = own.union(*[sources[each] for each in node.all_input_nodes])
        _check_devices(node, device)
        if node.target is ATTENTION:
            _check_attention(shape, Recorded(node), sources)
            sources[node] = set()
        elif node.meta.get("writes") and sources[node]:
            for base in set(map(base_of, node.meta["writes"])):
                for alias in [each for each in sources if base_of(each) is base]:
                    sources[alias] |= sources[node]
    if found := sources[graph.output_node()]:
        what = "its attention mask" if found == {MASK} else "its cache"
        raise Untraceable(f"it reads {what} other than through transformers' interface for attention")


def _check_writes(graph: Graph) -> None:
    """A buffer that counts would count padding too. One that is filled before it is read carries nothing over."""
    for node in graph.nodes:
        for target in node.meta.get("writes", ()):
            is_refilled = node.target is aten.copy_.default and all(user >= node for user in target.users)
            if isinstance(base_of(target).meta.get("key"), int) and not (is_refilled and target.op == "placeholder"):
                raise Untraceable("its forward pass changes one of its tensors")


def _check_positions(graph: Graph, tokens: int) -> None:
    """LongRoPE rotates every token by what the largest position says, which a chunk does not know."""
    keys: dict[Node, set[Any]] = {}
    for node in graph.nodes:
        keys[node] = ({node.meta.get("key")} & {TOKENS, POSITION_IDS}).union(
            *map(keys.__getitem__, node.all_input_nodes)
        )
        if keys[node] == {POSITION_IDS} and isinstance(layout(node), Layout) and shape_of(node).numel() % tokens:
            raise Untraceable("it reads the positions of all the prompt together")


def _check_attention(shape: StepShape, attention: Recorded, sources: dict[Node, set[Any]]) -> None:
    call, inputs = attention.call, attention.inputs
    layers = [key[1] for key in sources[inputs[SLOTS.k]] | sources[inputs[SLOTS.v]] if key != MASK]
    if sources[inputs[SLOTS.q]] or (layers and inputs[SLOTS.lengths] is None):  # a mask may show the unused slots
        raise Untraceable("its attention does not take a causal mask from transformers as it is")
    if shape.tokens > 1 and not call.causal:  # a chunk ends with padding, and the next is not there yet
        raise Untraceable("its attention over the prompt is not plainly causal")
    for window in (shape.cache.windows[layer] for layer in layers):
        if window and window < shape.cache.capacity and call.window != window:
            raise Untraceable("its cache drops tokens that its mask does not hide")


def _check_devices(node: Node, device: torch.device) -> None:
    """Arithmetic takes a number from the host as it is. Anything else would be a copy, which a graph cannot hold."""
    is_copy = node.target in (aten_cast, aten.copy_.default, aten.index.Tensor)
    for each in node.all_input_nodes:
        own = layout(each)
        if (
            isinstance(own, Layout)
            and own.device != device
            and (own.shape or is_copy or ("key" in each.meta and each.meta["key"] is not None))
        ):
            raise Untraceable(f"it has tensors on {own.device} and on {device}")
