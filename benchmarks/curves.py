"""Trains a small transformer on bytes of real text with each recipe, and writes the losses as JSON.

The text is Python's language reference, which comes with Python. Each seed fixes the first weights and the batches for
every recipe alike. Its last tenth is held out.
"""

import argparse
import json
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import fewbits as fb

RECIPES = ["bf16", "fp8", "fp8_tensor", "fp8_delayed", "mxfp8", "nvfp4"]
WIDTH, LAYERS, HEADS, LENGTH, BATCH = 256, 2, 4, 128, 16
RATE, WARM_UP, AVERAGED = 1e-3, 30, 10  # the curve has the mean of this many steps


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        # Each head prefers near bytes by a slope of its own, which tells it their order.
        behind = torch.arange(LENGTH, device=x.device)[:, None] - torch.arange(LENGTH, device=x.device)
        slopes = 4.0 ** -torch.arange(HEADS, device=x.device).view(-1, 1, 1)
        mask = torch.where(behind >= 0, -slopes * behind, -torch.inf).to(q.dtype)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


def transformer() -> nn.Module:
    model = nn.Sequential(nn.Embedding(256, WIDTH), *(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
    model.add_module("head", nn.Linear(WIDTH, 256))
    return model


def loss_of(model: nn.Module, text: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    windows = text[starts[:, None] + torch.arange(LENGTH + 1, device=text.device)]
    with torch.autocast(text.device.type, torch.bfloat16):
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1).float(), windows[:, 1:].flatten())


def train(recipe: str, seed: int, steps: int, device: str) -> tuple[torch.Tensor, float]:
    """Each step's loss, and the loss on the held-out text at the end."""
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    cut = len(text) * 9 // 10
    torch.manual_seed(seed)
    model, starts = transformer().to(device), torch.randint(cut - LENGTH, (steps, BATCH)).to(device)
    if recipe != "bf16":
        fb.convert(model, recipe, trainable=True)
    optimiser, losses = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), fused=True), []
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = RATE * min((step + 1) / WARM_UP, math.cos(step / steps * math.pi / 2) ** 2)
        loss = loss_of(model, text, starts[step])
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.detach())
    held_out = torch.arange(cut, len(text) - LENGTH, LENGTH, device=device).split(BATCH)[:-1]
    with torch.no_grad():
        return torch.stack(losses), float(torch.stack([loss_of(model, text, each) for each in held_out]).mean())


def measure(recipe: str, seeds: int, steps: int, device: str) -> dict[str, Any]:
    curves, finals = zip(*(train(recipe, seed, steps, device) for seed in range(seeds)), strict=True)
    curve = torch.stack(curves)[:, : steps // AVERAGED * AVERAGED].view(seeds, -1, AVERAGED).mean((0, 2))
    return {"held_out": [round(each, 4) for each in finals], "curve": [round(each, 4) for each in curve.tolist()]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = {recipe: measure(recipe, arguments.seeds, arguments.steps, device) for recipe in arguments.recipes}
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    arguments.output.write_text(json.dumps({"machine": machine, "recipes": results}) + "\n")


if __name__ == "__main__":
    main()
