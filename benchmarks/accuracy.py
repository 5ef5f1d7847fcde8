"""The accuracy of 4-bit weights on a CPU, as in docs/calibration.md: `python -m benchmarks.accuracy --help`.

It needs the folder `gensim/test/test_data` of gensim 4.4.0, and `usr/share/games/fortunes` of Debian's `fortunes`.
"""

import argparse
import bz2
import html
import re
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import fewbits as fb
from fewbits.nn._calibration.batches import WINDOW

LONG = 4000  # characters, which hold a window
INT4 = "int4[1,64]"
RECIPES = {
    "int4": fb.Recipe(INT4),
    "int4_head": fb.Recipe(INT4, head="int8_row"),
    "int4_128": fb.Recipe("int4_1x128"),
    "int4_fp8": fb.Recipe(INT4, "fp8_row"),
    "nvfp4_weights": fb.Recipe("nvfp4"),
    "nvfp4": fb.Recipe("nvfp4", "nvfp4"),
    "mxfp4_weights": fb.Recipe("mxfp4"),
}


def prose(markup: str) -> str:
    text = re.sub(r"<!--.*?-->|<ref[^>]*/>|<ref.*?</ref>", "", html.unescape(html.unescape(markup)), flags=re.DOTALL)
    for _ in range(4):  # templates nest
        text = re.sub(r"\{\{[^{}]*\}\}", "", text)
    text = re.sub(r"'{2,}|<[^>]*>", "", re.sub(r"\[\[(?:[^\[\]|]*\|)?([^\[\]|]*)\]\]", r"\1", text))
    lines = (line for line in text.split("\n") if len(line) > 200 and line[0].isalpha())
    return "\n\n".join(line for line in lines if not set(line) & set("[]{}|"))


def articles(gensim: Path) -> list[str]:
    dump = bz2.decompress(next(gensim.glob("enwiki-latest-*.bz2")).read_bytes()).decode()
    return [text for text in map(prose, re.findall(r"<text[^>]*>(.*?)</text>", dump, re.DOTALL)) if len(text) > LONG]


def scored(gensim: Path, fortunes: Path) -> list[str]:
    news = (gensim / "lee_background.cor").read_text()
    sayings = [(fortunes / name).read_text().split("\n%\n")[100:] for name in ("wisdom", "science")]
    return [
        *(news[news.index("\n", start) + 1 :] for start in range(0, 320000, 80000)),
        *("\n\n".join(" ".join(saying.split()) for saying in each) for each in sayings),
        *(topics[name] for name in ("objects", "execmodel")),
    ]


def windows(tokenizer: Any, texts: list[str]) -> list[torch.Tensor]:
    return [torch.tensor([tokenizer(text[:LONG]).input_ids[:WINDOW]]) for text in texts]


@torch.no_grad()
def predictions(model: Any, tests: list[torch.Tensor]) -> list[torch.Tensor]:
    return [model(each, use_cache=False).logits for each in tests]


def score(logits: list[torch.Tensor], originals: list[torch.Tensor]) -> str:
    divergence, agreement = 0.0, 0.0
    for pair in zip(logits, originals, strict=True):
        ours, original = (each.float().log_softmax(-1) for each in pair)
        divergence += float((original.exp() * (original - ours)).sum(-1).mean())
        agreement += float((original.argmax(-1) == ours.argmax(-1)).float().mean())
    return f"{divergence / len(logits):.4f}, {agreement / len(logits):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gensim", type=Path)
    parser.add_argument("fortunes", type=Path)
    parser.add_argument("runs", nargs="+", help=f"RECIPE:WINDOWS, RECIPE:0 or RECIPE:sampled, of {', '.join(RECIPES)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--blocks", type=int, help="quantize only so many, from the first")
    given = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    texts, tests = articles(given.gensim), windows(tokenizer, scored(given.gensim, given.fortunes))
    originals: list[torch.Tensor] = []
    for run in given.runs:
        recipe, text = run.split(":")
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=given.dtype)
        originals = originals or predictions(model, tests)
        blocks = range(model.config.num_hidden_layers)
        skip = (*fb.Recipe.skip, *(f"layers.{each}" for each in blocks[given.blocks or len(blocks) :]))
        calibration = text if text == "sampled" else windows(tokenizer, texts[: int(text)]) or None
        start = time.process_time()
        fb.convert(model, replace(RECIPES[recipe], skip=skip), calibration=calibration)
        seconds = time.process_time() - start
        print(f"{run}: {score(predictions(model, tests), originals)}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
