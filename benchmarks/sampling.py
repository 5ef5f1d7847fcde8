"""Choosing the next token: the fused sampler beside transformers' processors. Run it with `python -m`."""

from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.timing import race_graphs, race_on_host
from fewbits.integrations._generation.sampler import fused_sampler

VOCABULARY, LENGTH, CALLS = 151_936, 500, 10
TEMPERATURE, TOP_P = transformers.TemperatureLogitsWarper(0.7), transformers.TopPLogitsWarper(0.9)
CASES = {
    "greedy": [],
    "temperature": [TEMPERATURE],
    "top-k, top-p": [TEMPERATURE, transformers.TopKLogitsWarper(50), TOP_P],
    "top-p": [TEMPERATURE, TOP_P],
}


def theirs(processors: Any, logits: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
    scores = processors(text, logits.float())
    return torch.multinomial(scores.softmax(-1), 1) if processors else scores.argmax(-1)


def main() -> None:
    device = torch.device("cuda", 0)
    for rows in (1, 16, 64):
        logits = 3 * torch.randn(rows, VOCABULARY, device=device, dtype=torch.bfloat16)
        text = torch.randint(VOCABULARY, (rows, LENGTH + 1), device=device)
        unfinished, tokens, ends = text[:, 0] >= 0, text[:, 0].clone(), text[0, :2].clone()
        for name, listed in CASES.items():
            processors = transformers.LogitsProcessorList(listed)
            sampler = fused_sampler(processors, bool(listed), ends, ends[0], device)
            assert sampler is not None
            ours = {"fewbits": [partial(sampler, logits, text, LENGTH, unfinished, tokens)] * CALLS}
            both = ours | {"transformers": [partial(theirs, processors, logits, text)] * CALLS}
            host = race_on_host(ours)
            print(f"{rows} rows, {name}: GPU us {race_graphs(both, rounds=5)}, host us {host}", flush=True)


if __name__ == "__main__":
    main()
