"""Tiny checkpoints, vLLM engines on them in this process, and the log-probabilities that both should give."""

import contextlib
import gc
import logging
import os
import sys
import tempfile
from collections import Counter
from unittest import mock

import torch

from benchmarks.vllm_peer import ENVIRONMENT

# Before vLLM is imported. It reports nothing, asks no hub, and keeps to loopback.
os.environ |= ENVIRONMENT | {"FEWBITS_VLLM": "1", "VLLM_DISABLE_COMPILE_CACHE": "1"}
os.environ["VLLM_CACHE_ROOT"] = os.path.abspath(f"{__file__}/../../../build/vllm-cache")
if not torch.cuda.is_available():
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    sys.path.append(os.path.abspath(f"{__file__}/../host"))  # where vLLM finds the platform
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

import transformers
from architectures import ARCHITECTURES, tiny
from vllm import LLM, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins

import fewbits as fb
from fewbits.integrations._vllm import attention, hooks, launching, operators

# Qwen3.5's file imports its processors of images, which need torchvision.
for name in (
    "qwen2_vl.image_processing_qwen2_vl",
    "qwen2_vl.video_processing_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl",
):
    sys.modules[f"transformers.models.{name}"] = mock.MagicMock()
registry._run_in_subprocess = lambda function: function()  # which would import vLLM again for each architecture
# vLLM calls it several times for each model, at half a second each.
collect, gc.collect = gc.collect, lambda *_: 0
LIMITS = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 4, "block_size": 16}
LIMITS |= {"max_logprobs": -1}
LIMITS |= {"kv_cache_memory_bytes": 1 << 22, "gpu_memory_utilization": 0.02, "skip_tokenizer_init": True}
# The first takes two chunks, and the last shares two pages with it.
PROMPTS = [[3 + (7 * i + i * i // 5) % 60 for i in range(length)] for length in (43, 5)]
PROMPTS += [[*PROMPTS[0][:35], 9, 8]]


def model_of(name, dtype=torch.float32, **changes):
    """With two layers, so that one follows another."""
    kind, settings = ARCHITECTURES.get(name, ARCHITECTURES["llama"])
    if name == "deepseek_v3":  # transformers implies these
        settings = settings | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    with mock.patch.dict(ARCHITECTURES, {name: (kind, settings | {"num_hidden_layers": 2} | changes)}):
        return tiny(name, dtype)


def written(folder, name, recipe=None, dtype=torch.float32, **changes):
    model = model_of(name, dtype, **changes)
    if recipe is None:
        model.save_pretrained(folder)
    else:
        fb.convert(model, recipe).save_pretrained(folder, portable=False)
    return folder


@contextlib.contextmanager
def logged():
    """Our lines in vLLM's log."""
    lines = []
    with mock.patch.object(
        logging.getLogger("vllm.fewbits"), "filters", [lambda each: lines.append(each.getMessage())]
    ):
        yield lines


@contextlib.contextmanager
def counted():
    """How often the plugin calls each of our operations. Those of `Paged` are called once for each plan."""
    counts = Counter()
    launching._runs.clear()
    named = [(operators, name) for name in ("products", "experts", "write_cache")]
    named += [(attention, "paged_attention"), (attention, "write_pages")]

    def counting(name, function):
        return lambda *args, **named: counts.update([name]) or function(*args, **named)

    with contextlib.ExitStack() as stack:
        for module, name in named:
            stack.enter_context(mock.patch.object(module, name, counting(name, getattr(module, name))))
        yield counts


@contextlib.contextmanager
def without_plugin():
    load_general_plugins()
    with contextlib.ExitStack() as stack:
        for owner, name in hooks.WRAPPERS:
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name).__wrapped__))
        yield


@contextlib.contextmanager
def engine(folder, compiled=False, **options):
    """Compiled, it is traced once and cut into pieces as on a GPU, and `compiled` may name the pieces' compiler."""
    how = {"compilation_config": {"backend": compiled}} if compiled else {"enforce_eager": True}
    torch.compiler.reset()
    with contextlib.ExitStack() as stack:
        stack.callback(leave_groups)
        llm = LLM(str(folder), **({"dtype": "float32"} | LIMITS | how | options))
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def loaded(folder, **options):
    """vLLM's model, from its own loader, with no engine."""
    config = EngineArgs(str(folder), enforce_eager=True, **(LIMITS | options)).create_engine_config()
    with set_current_vllm_config(config):
        parallel_state.init_distributed_environment(1, 0, f"file://{tempfile.mktemp(dir=folder)}", 0, "gloo")
        try:
            parallel_state.initialize_model_parallel()
            return get_model(vllm_config=config)
        finally:
            leave_groups()


def free_memory():
    """Of the engines that have ended. vLLM hides its objects from the collector."""
    gc.unfreeze()
    collect()
    torch.cuda.empty_cache()


def leave_groups():
    """The next model may need others."""
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def layers_of(model):
    return [each for each in model.modules() if isinstance(each, LinearBase | RoutedExperts)]


def matrices_for(layer, weights):
    """What one of vLLM's layers should hold, from the weights of transformers' model."""
    if isinstance(layer, RoutedExperts):
        return [weights[f"{layer.layer_name}.{name}"] for name in ("gate_up_proj", "down_proj")]
    return [torch.cat([weights[f"{name}.weight"] for name in joined_names(layer)])]


def joined_names(layer):
    parent, _, own = layer.prefix.rpartition(".")
    return [f"{parent}.{name}" for name in layer.quant_config.packed_modules_mapping.get(own, [own])]


def answers(llm):
    """For each prompt its tokens with three new ones, and each new one's distribution. The last is asked later."""
    options = SamplingParams(temperature=0, max_tokens=3, logprobs=-1, ignore_eos=True, detokenize=False)
    outputs = [
        output
        for batch in (PROMPTS[:2], PROMPTS[2:])
        for output in llm.generate([{"prompt_token_ids": each} for each in batch], options, use_tqdm=False)
    ]
    assert outputs[2].num_cached_tokens == 32
    return [
        (
            [*output.prompt_token_ids, *output.outputs[0].token_ids],
            torch.tensor([[step[token].logprob for token in sorted(step)] for step in output.outputs[0].logprobs]),
        )
        for output in outputs
    ]


class RoundingCache(transformers.DynamicCache):
    """To FP8 with a scale of 1, which is vLLM's where a checkpoint has none."""

    def update(self, keys, values, *rest, **named):
        return super().update(*(each.to(torch.float8_e4m3fn).to(each.dtype) for each in (keys, values)), *rest, **named)


@torch.no_grad()
def answers_of(model, found, cache=None):
    """A model's own, for the same tokens."""
    logits = [
        model(torch.tensor([tokens[:-1]]), past_key_values=cache and cache()).logits[0, -3:] for tokens, _ in found
    ]
    return [(tokens, each.float().log_softmax(-1)) for (tokens, _), each in zip(found, logits, strict=True)]


def errors(found, model, cache=None):
    """Of `answers`, as a share of the spread of the model's own log-probabilities."""
    own, wanted = (torch.cat([each for _, each in rows]) for rows in (found, answers_of(model, found, cache)))
    return (own - wanted).abs() / wanted.std()
