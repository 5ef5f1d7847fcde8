"""Trains a small byte-level model in low precision on several ranks, on the text of this file.

torchrun --nproc-per-node 2 examples/train_distributed.py --parallel fsdp --recipe fp8_delayed

It uses one GPU for each rank, with NCCL, or else the CPU, with gloo.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import fewbits as fb
from fewbits.parallel import ColwiseParallel, RowwiseParallel, sync_history

CONTEXT = 8  # bytes from which the next is predicted


class Block(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate_proj, self.up_proj = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Model(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width // CONTEXT)
        self.blocks = nn.Sequential(Block(width, inner), Block(width, inner))
        self.head = nn.Linear(width, 256)

    def forward(self, context: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(context).flatten(1)))


def train(options: argparse.Namespace, device: torch.device) -> list[float]:
    """The loss at each step, averaged over the ranks."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,))
    torch.manual_seed(0)
    model = fb.convert(Model(128, 128 * ranks).to(device), options.recipe, trainable=True)
    torch.manual_seed(1 + rank)  # so that the ranks' stochastic rounding is independent
    run = model
    if options.parallel == "ddp":
        run = nn.parallel.DistributedDataParallel(model)
    elif options.parallel == "fsdp":
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    else:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        for block in model.blocks:
            parallelize_module(block, mesh, plan)
    # One list of parameters cannot mix tensors and DTensors, as tensor parallelism leaves them.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False if options.parallel == "tp" else None)

    windows = torch.tensor(list(Path(__file__).read_bytes()), device=device).unfold(0, CONTEXT + 1, 1)
    sampler, losses = torch.Generator().manual_seed(0), []
    for _ in range(options.steps):
        batch = windows[torch.randint(len(windows), (128 * ranks,), generator=sampler)]
        own = batch if options.parallel == "tp" else batch.chunk(ranks)[rank]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(run(own[:, :-1]).float(), own[:, -1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        sync_history(model)
        losses.append(loss.detach() / ranks)

    if options.save:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=options.save)
    mean = torch.stack(losses)
    dist.all_reduce(mean)
    return mean.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parallel", choices=["ddp", "fsdp", "tp"], default="ddp")
    parser.add_argument("--recipe", default="fp8", help="a name that fewbits.convert takes")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", help="a folder for a distributed checkpoint")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even where there are GPUs")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}; it must be at least 1")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")
    device = torch.device("cpu")
    if torch.cuda.is_available() and not options.cpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        losses = train(options, device)
        if dist.get_rank() == 0:
            for step in sorted({*range(0, options.steps, 10), options.steps - 1}):
                print(f"step {step + 1}: loss {losses[step]:.3f}")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
