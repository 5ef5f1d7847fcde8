"""The time and memory of 4-bit weights for Qwen3-8B's shape on a GPU: `python -m benchmarks.calibration`.

A few blocks of random weights lie on the CPU and are calibrated on the GPU. The figures for all 36 are extrapolated.
"""

import time
from typing import Any

import torch
import transformers

import fewbits as fb
from fewbits.nn._calibration.batches import TOKENS, WINDOW, keyword_batches
from fewbits.nn._calibration.calibrate import Calibration
from fewbits.nn._convert.joined import quantize_weight
from fewbits.nn._convert.survey import survey

BLOCKS, TIMED = 36, 2
SAMPLED = 32, 64  # windows, as many as are sampled at once, and their length
SHAPE = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
DEVICE = torch.device("cuda")


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


class Timed(dict[str, Any]):
    """Notes when each layer is finished."""

    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []
        self.first_peak = 0  # in the first pass, or in rounding the first layers

    def update(self, layers: Any) -> None:  # type: ignore[override]
        super().update(layers)
        self.times.append(now())
        self.first_peak = self.first_peak or torch.cuda.max_memory_allocated()


def search(block: torch.nn.Module) -> None:
    weights = [each for each in block.parameters() if each.ndim == 2]
    for format in (fb.Recipe(name).weight for name in ("int4_1x128", "nvfp4", "mxfp4")):
        times = [now()]
        for _ in range(2):
            for weight in weights:
                quantize_weight(weight, format)
            times.append(now())
        first, second = times[1] - times[0], times[2] - times[1]
        print(
            f"search, {format}: {second * BLOCKS:.1f} s for the model, and {first - second:.1f} s to compile",
            flush=True,
        )


def calibrate(model: Any) -> None:
    recipe, done = fb.Recipe("int4_1x128"), Timed()
    windows = torch.randint(model.config.vocab_size, (TOKENS["cuda"] // WINDOW, WINDOW))
    batches = [((), each | {"use_cache": False}) for each in keyword_batches(windows, DEVICE)]
    torch.cuda.reset_peak_memory_stats()
    start = now()
    with Calibration(model, survey(model, recipe), recipe, DEVICE) as job:
        job.run(batches, 0, done)
    steps = len(done.times) // TIMED
    first, block = done.times[0] - start, done.times[-1] - done.times[-1 - steps]
    print(f"{windows.numel()} tokens: {first:.1f} s until the first layers are done, then {block:.1f} s a block")
    print(f"at most {(first / TIMED + block) * BLOCKS / 60:.1f} minutes, which counts the head {BLOCKS // TIMED} times")
    others = (BLOCKS - TIMED) * sum(each.nbytes for each in model.model.layers[0].parameters())
    print(f"peak: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB", end=", ")
    print(f"or {(done.first_peak + others) / 1e9:.1f} GB if the first pass keeps every block", flush=True)


def sample(model: Any) -> None:
    """Of the whole model, in short windows. A step's time is the host's, so it does not grow with them."""
    recipe, tokens = fb.Recipe("int4_1x128"), SAMPLED[0] * SAMPLED[1]
    with Calibration(model, survey(model, recipe), recipe, DEVICE) as job:
        job.sample(tokens, 0)  # to warm up
        start = now()
        job.sample(tokens, 0)
        print(f"sampling the text: {(now() - start) * TOKENS['cuda'] / tokens / 60:.1f} minutes more", flush=True)


def build(blocks: int, **settings: int) -> Any:
    config = transformers.Qwen3Config(**SHAPE, **settings, num_hidden_layers=blocks, head_dim=128, vocab_size=151936)
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


if __name__ == "__main__":
    model = build(TIMED)
    search(model.model.layers[0])
    calibrate(model.cpu())
    sample(build(BLOCKS, max_position_embeddings=SAMPLED[1]))
