"""The time and memory of `fb.load` on Linux, beside reading its file: `python -m benchmarks.loading [DEVICE [NAME]]`.

The checkpoints have random codes, in the layers of Llama-3.2-1B or in eight of Qwen3-8B's.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

import fewbits as fb
from fewbits._formats import ELEMENTS

Tensors = dict[str, torch.Tensor]
ROUNDS = 3
SHAPES = {"1B": (2048, 8192, 16), "8B": (4096, 12288, 8)}  # the two widths, and the layers


def words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def awq(n: int, k: int) -> Tensors:
    return {"qweight": words(k, n // 8), "qzeros": words(k // 128, n // 8), "scales": torch.rand(k // 128, n).half()}


def gptq(n: int, k: int, order: Callable[[int], torch.Tensor] = torch.arange) -> Tensors:
    zeros = torch.full((k // 128, n // 8), 0x77777777, dtype=torch.int32)
    return awq(n, k) | {"qweight": words(k // 8, n), "qzeros": zeros, "g_idx": (order(k) // 128).int()}


def nf4(n: int, k: int) -> Tensors:
    state = {"quant_type": "nf4", "blocksize": 64, "shape": [n, k], "nested_blocksize": 256, "nested_offset": 1.0}
    return {
        "weight": words(n * k // 8, 1).view(torch.uint8).view(-1, 1),
        "weight.absmax": words(n * k // 256).view(torch.uint8),
        "weight.quant_map": torch.tensor(ELEMENTS["nf4"].table),
        "weight.nested_absmax": torch.rand(-(-n * k // 64 // 256)),
        "weight.nested_quant_map": torch.linspace(-1, 1, 256),
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }


def fp8(n: int, k: int) -> Tensors:
    codes = (words(n, k // 4) & 0x3F3F3F3F).view(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": torch.rand(n // 128, k // 128)}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
CONVENTIONS: dict[str, tuple[dict[str, Any], Callable[[int, int], Tensors]]] = {
    "fp8": ({"quant_method": "fp8"}, fp8),
    "AWQ": ({"quant_method": "awq"}, awq),
    "GPTQ": (GPTQ, gptq),
    "GPTQ, scattered": (GPTQ, lambda n, k: gptq(n, k, torch.randperm)),
    "NF4": ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, nf4),
}


def write(folder: Path, name: str, **sizes: int) -> None:
    settings, encode = CONVENTIONS[name]
    config = transformers.LlamaConfig(num_attention_heads=8, num_key_value_heads=4, tie_word_embeddings=True, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    tensors: Tensors = {}
    for key, parameter in model.named_parameters():
        if key.endswith("_proj.weight"):
            tensors |= {key.removesuffix("weight") + part: each for part, each in encode(*parameter.shape).items()}
        else:
            tensors[key] = torch.ones(parameter.shape, dtype=torch.bfloat16)
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(
            config.to_dict()
            | {"architectures": [type(model).__name__], "quantization_config": settings, "dtype": "bfloat16"}
        )
    )


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def seconds(run: Callable[[], object], path: Path, cold: bool) -> float:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if cold:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    held = run()  # noqa: F841, since freeing it is no part of loading
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(folder: Path, device: str) -> str:
    """A tiny model of the same kind is loaded first, so that no import is counted."""
    transformers.logging.disable_progress_bar()
    fb.load(folder / "tiny", device=device)
    Path("/proc/self/clear_refs").write_text("5")
    before, path = status("VmRSS"), folder / "model.safetensors"
    sizes = [each.nbytes for each in fb.load(folder, device=device).parameters()]
    peak = status("VmHWM") - before if device == "cpu" else torch.cuda.max_memory_allocated()
    runs = (lambda: fb.load(folder, device=device), path.read_bytes)
    rounds = [[seconds(run, path, cold) for cold in (True, False) for run in runs] for _ in range(ROUNDS)]
    megabytes = (f"{size / 1e6:.0f}" for size in (path.stat().st_size, peak, sum(sizes) + max(sizes)))
    return " | ".join([*megabytes, *(f"{min(times):.2f}" for times in zip(*rounds, strict=True))])


def main(device: str = "cpu", what: str | None = None) -> None:
    """`what` is one convention, or in the process that measures it, its folder."""
    if what is not None and what not in CONVENTIONS:
        print(measure(Path(what), device))
        return
    print(
        "convention | file MB | peak MB | model and largest tensor MB | cold: load s | read s | cached: load s | read s"
    )
    for (shape, (hidden, inner, layers)), name in product(SHAPES.items(), CONVENTIONS if what is None else [what]):
        with tempfile.TemporaryDirectory() as scratch:
            write(
                Path(scratch),
                name,
                hidden_size=hidden,
                intermediate_size=inner,
                num_hidden_layers=layers,
                vocab_size=32000,
            )
            write(
                Path(scratch, "tiny"), name, hidden_size=256, intermediate_size=256, num_hidden_layers=1, vocab_size=8
            )
            print(shape, name, end=" | ", flush=True)
            subprocess.run([sys.executable, "-m", "benchmarks.loading", device, scratch], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
