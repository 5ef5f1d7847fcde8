"""vLLM's times for `benchmarks.generation`, in a process of its own, which takes a model, a recipe and a JSON file.

It runs in its default mode, compiled and with CUDA graphs. It stays on loopback, and reports no usage.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True}
SCHEMES = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "int4_weights": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4, "input_activations": None}},
        "quantization_status": "compressed",
    },
}


def served_config(name: str, recipe: str, **changes: Any) -> Any:
    from benchmarks.generation import config_of

    config = config_of(name, dtype="bfloat16", quantization_config=SCHEMES[recipe], **changes)
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    if recipe == "fp8":  # as published mixtures have it
        routers = [f"model.layers.{number}.mlp.gate" for number in range(config.num_hidden_layers)]
        config.quantization_config = SCHEMES[recipe] | {
            "modules_to_not_convert": routers * hasattr(config, "num_experts")
        }
    return config


def engine(name: str, recipe: str) -> Any:
    os.environ.update(ENVIRONMENT)  # before vLLM and the hub's client read it
    from vllm import LLM

    from benchmarks.generation import LONG_PROMPT

    config = served_config(name, recipe)
    limits = {"max_model_len": LONG_PROMPT + 8, "max_num_seqs": 64, "kv_cache_memory_bytes": 7 << 30}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        options = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
        graphs = {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 64, 512]}  # the last is for the short prompt
        return LLM(folder, **options, **limits, gpu_memory_utilization=0.1, compilation_config=graphs)


def times(llm: Any) -> dict[str, float]:
    from vllm import SamplingParams

    from benchmarks.generation import BATCHES, LONG_PROMPT, PROMPT, STEPS

    def milliseconds(batch: int, prompt: int, new_tokens: int, rounds: int) -> float:
        texts = [{"prompt_token_ids": [(7919 * b + 31 * t) % 100000 + 3 for t in range(prompt)]} for b in range(batch)]
        options, found = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False), []
        for _ in range(rounds):
            start = time.perf_counter()
            llm.generate(texts, options, use_tqdm=False)
            found.append((time.perf_counter() - start) * 1e3)
        return min(found)

    calls = {n: [milliseconds(n, PROMPT, count, 3) for count in (2, STEPS + 2)] for n in BATCHES}
    steps = {f"batch {n}": round((long - short) / STEPS, 3) for n, (short, long) in calls.items()}
    return steps | {f"prefill of {n}": round(milliseconds(1, n, 1, 5), 2) for n in (PROMPT, LONG_PROMPT)}


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(times(engine(*sys.argv[1:3]))))
