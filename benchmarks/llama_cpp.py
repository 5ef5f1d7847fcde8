"""Plain `generate` on the CPU beside llama.cpp: `python -m benchmarks.llama_cpp OUTPUT.json --source DIR --files DIR`.

The source is llama.cpp's, for its converter and its `gguf` package. llama-bench, llama-quantize and llama-perplexity
must be on PATH, built with `-DGGML_NATIVE=ON`. Both sides' files are made once, and kept in the second folder.
"""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy
import torch
import transformers
from huggingface_hub import snapshot_download

import fewbits as fb
from benchmarks.timing import machine
from fewbits._cli.arguments import read_text
from fewbits._cli.language_model import Totals
from fewbits._cli.measures import size

LLAMA = transformers.LlamaConfig(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32, num_key_value_heads=8,
    vocab_size=128256, tie_word_embeddings=True,
)  # fmt: skip
MODELS = {
    "Llama-3.2-1B": None,  # its shape, with seeded weights
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite-3.1-1b-a400m": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
RECIPES = {"Q4_0": "int4_int8", "Q8_0": "int8"}
HEAD = "int8_row"
PROMPTS, STEPS, REPEATS = (128, 1024), 64, 3
WINDOW, WINDOWS = 512, 8  # llama-perplexity scores the second half of each


def run(*command: Any) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout


def original(name: str) -> Any:
    if MODELS[name]:
        return transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.bfloat16).eval()
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(LLAMA, dtype=torch.bfloat16).eval()


def write_seeded(path: Path) -> None:
    """llama.cpp's converter needs a tokenizer, which this model lacks."""
    import gguf

    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 16)
    sizes = {"context_length": 2048, "embedding_length": 2048, "block_count": 16, "feed_forward_length": 8192}
    sizes |= {"head_count": 32, "head_count_kv": 8, "vocab_size": 128256}
    for field, value in (sizes | {"layer_norm_rms_eps": LLAMA.rms_norm_eps}).items():
        getattr(writer, f"add_{field}")(value)
    writer.add_tokenizer_model("no_vocab")
    for key, weight in original("Llama-3.2-1B").named_parameters():
        writer.add_tensor(
            names.get_name(key, (".weight",)), (weight.half() if weight.ndim > 1 else weight.float()).numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Files:
    def __init__(self, folder: Path, source: Path, name: str) -> None:
        self.folder, self.source, self.name = folder / name, source, name
        self.folder.mkdir(parents=True, exist_ok=True)

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (path := self.folder / name).exists():
            make(partial := self.folder / f"partial-{name}")
            partial.rename(path)
        return path

    def theirs(self, kind: str) -> Path:
        if kind != "F16":
            return self.made(f"{kind}.gguf", lambda path: run("llama-quantize", self.theirs("F16"), path, kind))
        if (hub_id := MODELS[self.name]) is None:
            return self.made("F16.gguf", write_seeded)
        folder = snapshot_download(hub_id, allow_patterns=["*.json", "merges.txt", "model*.safetensors"])
        converter = sys.executable, self.source / "convert_hf_to_gguf.py", folder, "--outtype", "f16", "--outfile"
        return self.made("F16.gguf", lambda path: run(*converter, path))

    def ours(self, kind: str) -> Any:
        def make(path: Path) -> None:
            torch.save(fb.convert(original(self.name), RECIPES[kind], head=HEAD), path)

        return torch.load(self.made(f"{kind}.pt", make), weights_only=False)


def bandwidth() -> float:
    """The bytes a second with which these threads read 512 MB, in the better of a sum and a GEMV."""
    x, w = (
        fb.quantize(torch.ones(1, 2048), "int8_row"),
        fb.quantize(torch.ones(1, 2048).expand(1 << 18, -1), "int8_row"),
    )
    words = w.data.view(torch.int64)
    return w.data.nbytes / min(least_seconds(words.sum), least_seconds(lambda: fb.gemm(x, w)))


def bytes_read(model: Any) -> int:
    """For each token. These models' heads are their embeddings."""
    experts = sum(size(each) for each in model.modules() if isinstance(each, fb.nn.Experts))
    share = model.config.num_experts_per_tok / model.config.num_local_experts if experts else 1
    return round(size(model) - experts * (1 - share))


def least_seconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def their_speed(path: Path, prompt: int, steps: int) -> float:
    """With flash attention or without, whichever is faster. The first run warms it up."""
    options = "-t", torch.get_num_threads(), "-p", prompt, "-n", steps, "-r", REPEATS, "-fa", "on,off", "--no-warmup"
    results = json.loads(run("llama-bench", "-m", path, *options, "-o", "json"))
    return max(speed for result in results for speed in result["samples_ts"])


def tokens_of(prompt: int) -> torch.Tensor:
    """At random, as llama-bench's are."""
    return torch.randint(10, 49_000, (1, prompt), generator=torch.Generator().manual_seed(0))


def generate(model: Any, prompt: int, steps: int, **options: Any) -> Any:
    return model.generate(tokens_of(prompt), min_new_tokens=steps, max_new_tokens=steps, do_sample=False, **options)


def check(model: Any) -> None:
    """A chunk of the prompt and replayed steps, against the model's own forward pass.

    Where a sum differs in its last bit an activation may move to the next code, which is noise of up to 15%. A
    wrong token, position or head gives an error of about 1.
    """
    result = generate(model, PROMPTS[0], 4, return_dict_in_generate=True, output_logits=True)
    expected = model(result.sequences[:, :-1], logits_to_keep=4).logits[0].float()
    error = (torch.cat(result.logits) - expected).std(-1).norm() / expected.std(-1).norm()  # a shift changes nothing
    assert error < 0.2, f"generate differs from the model by {error:.1%}"


def speeds(files: Files, kind: str) -> Iterator[dict[str, Any]]:
    """Each side's best run. We have traced beforehand, and llama.cpp has loaded its file."""
    path, model = files.theirs(kind), files.ours(kind)
    memory = {"read": bytes_read(model), "bandwidth": round(bandwidth())}
    check(model)
    for prompt in (*PROMPTS, 0):
        if prompt:
            fb.explain(model.generate, tokens_of(prompt), max_new_tokens=1, do_sample=False)
            ours = prompt / least_seconds(lambda: generate(model, prompt, 1))  # noqa: B023
        else:
            generate(model, 4, 3)
            longer, shorter = (least_seconds(lambda: generate(model, 4, n)) for n in (STEPS + 1, 1))  # noqa: B023
            ours = STEPS / (longer - shorter)
        theirs = their_speed(path, prompt, 0 if prompt else STEPS)
        row = {"model": files.name, "kind": kind, "prompt": prompt} | ({} if prompt else memory)
        yield row | {"tokens_per_second": {"fewbits": round(ours, 1), "llama.cpp": round(theirs, 1)}}


def divergences(files: Files, kind: str) -> dict[str, float]:
    """KL from the original, over the same tokens: the built-in prose, and then Python's language reference."""
    content = read_text(None, 1 << 20).content + "\n\n" + "\n".join(topics[each] for each in sorted(topics))
    text = files.made("text.txt", lambda path: path.write_text(content[: 8 * WINDOW * WINDOWS]))
    scoring = "llama-perplexity", "-f", text, "-c", WINDOW, "--chunks", WINDOWS, "-t", torch.get_num_threads()
    base = files.made("logits.bin", lambda path: run(*scoring, "-m", files.theirs("F16"), "--kl-divergence-base", path))
    report = run(*scoring, "-m", files.theirs(kind), "--kl-divergence-base", base, "--kl-divergence")
    (theirs,) = re.findall(r"Mean\s+KLD:\s+([\d.]+)", report)
    windows = torch.from_numpy(numpy.fromfile(base, numpy.int32, WINDOW * WINDOWS, offset=20)).long().view(WINDOWS, -1)
    totals, models = Totals(), (original(files.name).float(), files.ours(kind).float())  # as llama.cpp computes
    for window in windows:
        totals.add(
            *[each(window[None], logits_to_keep=WINDOW // 2).logits[0, :-1] for each in models],
            window[WINDOW // 2 + 1 :],
        )
    return {"fewbits": round(totals.divergence / totals.predictions, 4), "llama.cpp": round(float(theirs), 4)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file, in which rows that are measured again are replaced")
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--files", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--kinds", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--accuracy", action="store_true", help="measure sizes and KL divergence, and not speed")
    arguments = parser.parse_args()
    sys.path.append(str(arguments.source / "gguf-py"))
    results = json.loads(arguments.output.read_text()) if arguments.output.exists() else {"suites": {}}
    results |= {"machine": machine("cpu"), "versions": {name: version(name) for name in ("torch", "llvmlite")}}
    for name, kind in ((name, kind) for name in arguments.models for kind in arguments.kinds):
        files = Files(arguments.files, arguments.source, name)
        if arguments.accuracy:
            sizes = {"fewbits": size(files.ours(kind)), "llama.cpp": files.theirs(kind).stat().st_size}
            kl = divergences(files, kind) if MODELS[name] else {}
            suite, rows = "llama_cpp_sizes", [{"model": name, "kind": kind, "bytes": sizes, "kl": kl}]
        else:
            suite, rows = "llama_cpp", list(speeds(files, kind))
        print(*rows, sep="\n", flush=True)
        others = [row for row in results["suites"].get(suite, []) if (row["model"], row["kind"]) != (name, kind)]
        results["suites"][suite] = sorted(others + rows, key=lambda row: ([*MODELS].index(row["model"]), row["kind"]))
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
