"""The memory and time of `fewbits quantize` on Linux: `python -m benchmarks.checkpoints`. It downloads 3 GB."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

REAL = [
    ("HuggingFaceTB/SmolLM2-135M-Instruct", ["--recipe", "fp8"]),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", ["--recipe", "fp8", "--shard-size", "20MB"]),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", ["--recipe", "nvfp4", "--shard-size", "20MB"]),
    ("ibm-granite/granite-3.1-1b-a400m-instruct", ["--recipe", "fp8"]),
    ("ibm-granite/granite-3.1-1b-a400m-instruct", ["--recipe", "fp8", "--shard-size", "200MB"]),
]
# In a process of its own, since a child's peak starts at its parent's size.
_MAKE = """
import sys, torch, transformers
from fewbits._checkpoints.folder.shards import Shards
from fewbits._checkpoints.folder.sources import locate
folder, what = sys.argv[1:]
if what.isdigit():
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 32, "num_attention_heads": 4}
    config = transformers.Qwen3MoeConfig(vocab_size=1024, num_hidden_layers=int(what), **sizes)
else:
    config = transformers.AutoConfig.from_pretrained(what, num_hidden_layers=1, vocab_size=64, pad_token_id=0)
    config.intermediate_size, config.num_local_experts = 128, 2
    print(max(entry.nbytes for entry in locate(what).shards().values()))
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
"""


class Run(NamedTuple):
    peak: int
    seconds: float  # of all cores
    shard: int  # the largest


def run(source: str | Path, options: list[str], scratch: Path) -> Run:
    arguments = ["quantize", source, scratch / "out", "--overwrite", "--device", "cpu", *options]
    child = subprocess.Popen([sys.executable, "-m", "fewbits", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"fewbits {arguments} failed")
    shard = max(path.stat().st_size for path in (scratch / "out").glob("*.safetensors"))
    return Run(usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime, shard)


def make(folder: Path, what: str) -> str:
    return subprocess.run(
        [sys.executable, "-c", _MAKE, folder, what], stdout=subprocess.PIPE, check=True
    ).stdout.decode()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        largest = {model: int(make(scratch / model, model)) for model in dict(REAL)}
        print("model, options, start-up MB, MB above it, bound in MB, CPU seconds")
        for model, options in REAL:
            start, real = run(scratch / model, options, scratch), run(model, options, scratch)
            sizes = (start.peak, real.peak - start.peak, 3 * largest[model] + real.shard)
            print(model, " ".join(options), *(f"{size / 1e6:.0f}" for size in sizes), f"{real.seconds:.1f}", sep=", ")
        print("layers, source MB, CPU seconds")
        for layers in (1, 16, 32, 64):
            make(scratch / "made", str(layers))
            size = sum(path.stat().st_size for path in (scratch / "made").glob("*.safetensors"))
            print(layers, f"{size / 1e6:.0f}", f"{run(scratch / 'made', [], scratch).seconds:.1f}", sep=", ")


if __name__ == "__main__":
    main()
