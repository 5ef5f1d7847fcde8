"""`fewbits info MODEL`: what a checkpoint's config and headers say, and what would run it."""

from typing import Any

import torch

import fewbits
from fewbits._checkpoints.contents import Contents, contents_of
from fewbits._checkpoints.conventions.notes import unsealed
from fewbits._checkpoints.conventions.parsing import method_of, quantization_settings
from fewbits._checkpoints.folder.sources import locate
from fewbits._checkpoints.loading import doubts
from fewbits._checkpoints.model.layers import Parameter
from fewbits._cli import pretrained
from fewbits._cli.arguments import failing_as
from fewbits._cli.environment import describe_device
from fewbits._qtensor import QTensor
from fewbits.nn._convert.joined import by_expert

ROWS = (1, 512)  # of decoding and of a prompt


def describe(name: str, device: torch.device) -> dict[str, Any]:
    pretrained.import_transformers()
    with failing_as("", ValueError):
        source = locate(name, weights=False)
        described = quantization_settings(source)
    settings = described[1] if described else None
    report: dict[str, Any] = {
        "model": name,
        "model_type": source.settings.get("model_type"),
        "convention": method_of(unsealed(settings)) if isinstance(settings, dict) else None,
        **describe_device(device),
        **dict.fromkeys(("file_bytes", "class", "dtype", "parameters", "memory_bytes", "refusal")),
        "layers": [],
        "expanded": [],
        "warnings": [],
    }
    try:
        shards = source.headers()
        report["file_bytes"] = sum(entry.nbytes for entry in shards.values())
        contents = contents_of(source, shards, True)
    except ValueError as error:
        return report | {"refusal": str(error)}
    return report | {
        "class": type(contents.empty).__name__,
        "dtype": str(contents.dtype).removeprefix("torch."),
        "parameters": sum(each.numel() for each in contents.empty.parameters()),
        "memory_bytes": sum(contents.sizes(contents.dtype).values()),
        "layers": _kinds(contents, device),
        "expanded": list(contents.found.expanded),
        "warnings": list(doubts(source, contents)),
    }


def _kinds(contents: Contents, device: torch.device) -> list[dict[str, Any]]:
    """The layers that have one scheme."""
    kinds: dict[Any, dict[str, Any]] = {}
    kernels: dict[Any, list[str]] = {}
    for name, parameters in contents.found.layers.items():
        first = next(iter(parameters.values()))
        weight, activation, static = scheme = first.first.meant
        is_table = isinstance(contents.empty.get_submodule(name), torch.nn.Embedding)
        kind = "experts" if first.halves else "embedding" if is_table else "linear"
        found = kinds.setdefault(
            (kind, scheme),
            {"kind": kind, "weight": str(weight), "activation": activation and str(activation), "calibrated": static}
            | {"count": 0, "bytes": 0, "kernels": {str(rows): [] for rows in ROWS}},
        )
        found["count"] += 1
        for parameter in parameters.values():
            found["bytes"] += parameter.nbytes
            if not is_table and (key := (kind, scheme, parameter.first.shape)) not in kernels:
                kernels[key] = [_kernel(parameter, rows, contents.dtype, device) for rows in ROWS]
                for names, kernel in zip(found["kernels"].values(), kernels[key], strict=True):
                    names += [] if kernel in names else [kernel]
    return list(kinds.values())


def _kernel(parameter: Parameter, rows: int, dtype: torch.dtype, device: torch.device) -> str:
    """For experts, that of two of them. Nothing is written to the operands, so a CPU gives them no memory."""
    (weight, activation, _), shape = parameter.first.meant, parameter.first.shape[-2:]
    x: Any = torch.empty(rows, shape[1], dtype=dtype, device=device)
    x = x if activation is None else QTensor.empty(x.shape, activation, device=device)
    if parameter.halves:
        w, offs = QTensor.empty((2, *shape), by_expert(weight), device=device), torch.zeros(2, dtype=torch.int32)
        plan = fewbits.explain(fewbits.grouped_gemm, x, w, offs.to(device), to=dtype)
    else:
        plan = fewbits.explain(fewbits.gemm, x, QTensor.empty(shape, weight, device=device), to=dtype)
    return f"{plan.backend} {plan.kernel}"
