"""`sync_history`."""

import torch
import torch.distributed as dist

from fewbits._checks import check_module
from fewbits._compat import foreach_copy_
from fewbits.nn._training.layer import TrainableLayer


def sync_history(model: torch.nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Gives every rank the largest magnitudes that any has recorded for delayed scaling, in one all-reduce.

    Every rank of the group must call it, between a backward pass and the next forward pass. It does nothing to a model
    without delayed scaling.

    Args:
        model: A model with the same layers on every rank of the group.
        group: By default, all ranks.
    """
    check_module("model", model)
    layers = [module for module in model.modules() if isinstance(module, TrainableLayer)]
    own = [history for layer in layers if (history := layer.amax_history) is not None]
    if own:
        # Under `fully_shard`, a layer that has not run may still have its history on the CPU.
        device = next((history.device for history in own if not history.is_cpu), own[0].device)
        joined = torch.cat([history.flatten().to(device) for history in own])
        dist.all_reduce(joined, dist.ReduceOp.MAX, group)
        parts = joined.split([history.numel() for history in own])
        foreach_copy_(own, [part.view_as(history) for part, history in zip(parts, own, strict=True)])
