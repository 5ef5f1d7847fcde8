"""A converted model's `generate`: transformers' own, with our loop in the place of `_sample` wherever it can serve."""

import copy
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from transformers import GenerationMixin, MaxLengthCriteria
from transformers.generation.utils import GENERATION_MODES_MAPPING
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fewbits._compat import count_dispatch_modes
from fewbits._graph import Untraceable
from fewbits._ops.core.backends import backend_for
from fewbits._ops.core.explain import Explained, Explanation, recorder
from fewbits._options import Settings, state
from fewbits.integrations._generation.decoder import CHUNK_ROWS, Decoder
from fewbits.integrations._generation.loop import Chooser, decode
from fewbits.integrations._generation.snapshot import SERVED
from fewbits.integrations._generation.steps import Changed, steps_of
from fewbits.integrations._generation.user_code import is_users

NO_LIMIT = 1 << 62
_INHERITED = ("_sample", "_prefill", "_update_model_kwargs_for_generation")


def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers looks its loop up on the class, so it is given a stand-in with the model's own attributes."""
    if torch.compiler.is_compiling():
        return type(model).generate(model, *args, **kwargs)
    stand_in: Any = object.__new__(_with_our_loop(model.__class__))
    object.__setattr__(stand_in, "__dict__", vars(model))
    object.__setattr__(stand_in, "_fewbits_model", model)
    return type(model).generate(stand_in, *args, **kwargs)


@cache
def _with_our_loop(kind: type) -> type:
    def _sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        while True:
            with suppress(Changed):
                return sample(self._fewbits_model, *args, **kwargs)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.generation:
            raise Explained(_eager("it is neither greedy decoding nor sampling"))
        return self._fewbits_model(*args, **kwargs)

    assert GENERATION_MODES_MAPPING["sample"] == _sample.__name__
    own = {"_sample": _sample, "__call__": __call__, "__slots__": ("_fewbits_model",)}
    return type(kind.__name__, (kind,), own | {"__module__": kind.__module__, "__qualname__": kind.__qualname__})


def _eager(reason: str) -> Explanation:
    return Explanation("none", "eager", {}, f"the model runs as it is, since {reason}", 0)


def _is_inherited(model: Any, name: str) -> bool:
    function = getattr(GenerationMixin, name)
    return getattr(getattr(model, name), "__func__", None) is function and not is_users(function)


def _check(model: Any, device: torch.device, config: Any, synced_gpus: bool) -> None:
    settings = Settings.parse(state.text)
    attentions = F.scaled_dot_product_attention, *map(ALL_ATTENTION_FUNCTIONS.get, SERVED)
    reasons = {
        "disable_compile is True": config.disable_compile,
        "it is an assistant": config.is_assistant,
        "use_cache is False": not config.use_cache,
        "synced_gpus is True": synced_gpus,
        "attentions or hidden states are asked for": config.output_attentions or config.output_hidden_states,
        "it has an encoder": model.config.is_encoder_decoder,
        "it has a loop of its own": not all(_is_inherited(model, name) for name in _INHERITED),
        "the function for its attention is replaced": any(map(is_users, attentions)),
        f"it is on {device}": device.type not in CHUNK_ROWS,
        "batch_invariant is True": settings.batch_invariant,
        "autocast is on": device.type in CHUNK_ROWS and torch.is_autocast_enabled(device.type),
        "a dispatch mode is watching its operators": count_dispatch_modes(),
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        raise Untraceable(reason)


def sample(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    limit = min([each.max_length for each in stopping_criteria if type(each) is MaxLengthCriteria], default=NO_LIMIT)
    device = model.device
    with ExitStack() as stack:
        try:
            _check(model, device, generation_config, synced_gpus)
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            steps, new_tokens = stack.enter_context(steps_of(model, device)), max(limit - input_ids.shape[1], 1)
            given = copy.deepcopy(arguments) if recorder.generation else arguments
            decoder = Decoder(model, steps, input_ids, generation_config, given, new_tokens)
        except Untraceable as reason:
            if recorder.generation:
                raise Explained(_eager(str(reason))) from None
        else:
            chooser = Chooser(logits_processor, stopping_criteria, generation_config, input_ids, device)
            if recorder.generation:
                steps.verify()
                raise Explained(_explanation(decoder, chooser))
            return decode(decoder, chooser, input_ids, limit, stopping_criteria, generation_config, streamer)
    own = logits_processor, stopping_criteria, generation_config, synced_gpus, streamer
    return type(model)._sample(model, input_ids, *own, **arguments)


def _explanation(decoder: Decoder, chooser: Chooser) -> Explanation:
    """Where the model takes the prompt itself, that has to run before a step can be traced."""
    if not decoder.chunks:
        decoder.prefill(is_explained=True)
    if (step := decoder.step) is None:
        return _eager(decoder.reasons["decoding"])
    device, sizes = decoder.tokens.device, sorted({each.shape.tokens for each in decoder.chunks})
    how = "one CUDA graph" if device.type == "cuda" and not step.failure else "a fused graph"
    parts = [f"a step is {how}, for a batch of {step.shape.cache.batch} and {step.shape.cache.capacity} tokens"]
    parts += [f"it could not be captured: {step.failure}"] if step.failure else []
    prompt = f"is fused, in chunks of {' and '.join(map(str, sizes))}"
    parts.append(f"the prompt {prompt if sizes else 'is left to the model, since ' + decoder.reasons['prompt']}")
    parts.append(f"tokens are chosen by {'the fused sampler' if chooser.sampler else 'the logits processors'}")
    backend = backend_for(device, Settings.parse(state.text).backend)
    return Explanation(backend, "step", dict(step.runner.count_calls().most_common()), "; ".join(parts), 0)
