"""fewbits' own: the tensors are a `QTensor`'s parts, and the config's notes have the formats."""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits._checkpoints.conventions import notes
from fewbits._checkpoints.conventions.decoders import Convention, Layer
from fewbits._checkpoints.conventions.encoders import (
    SPANNED,
    Encoder,
    Harm,
    Obstacle,
    global_scale_of,
)
from fewbits._checkpoints.conventions.restating import Matrix, Scheme
from fewbits._checkpoints.model.sites import Site


def read(settings: dict[str, Any], activations: bool) -> Convention:
    meant = notes.meaning(settings, activations)

    def scheme(layer: Layer) -> Scheme:
        if (found := meant(layer.names[-1])) is None:
            raise ValueError("its tensors are quantized, but config.json has no scheme for it")
        return found

    suffixes = {name: (name,) for name in ("scale", "zero_point", "global_scale", "input_scale", "input_zero_point")}
    return Convention(scheme, suffixes | {"data": ("",), "input_global_scale": ("input_scale",)}, has_conv1d=True)


class Verbatim(Encoder):
    """A `QTensor`'s own parts, for what no public convention holds. The config's notes have the formats."""

    name = "fewbits' own"
    mixes = True

    def holds(self, scheme: Scheme) -> bool:
        return not (scheme.static and scheme.activation and scheme.activation.scale == "f64")

    def obstacles(
        self, sites: Sequence[Site], meant: dict[str, Scheme], written: dict[str, Scheme]
    ) -> dict[str, Obstacle]:
        def of(site: Site) -> Obstacle:
            harm = Harm.IMPOSSIBLE if site.unreachable else Harm.PRIVATE
            return (
                SPANNED if site.straddled else Obstacle(harm, site.obstacle or "no public convention holds the model")
            )

        return {site.name: of(site) for site in sites}

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        return {"quant_method": "fewbits"}

    def matrix(self, matrix: Matrix, scheme: Scheme, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        q, input_scale, input_zero_point = matrix
        found = {"weight": q.data, "weight_scale": q.scale, "weight_zero_point": q.zero_point}
        found |= {"weight_global_scale": None if q.global_scale is None else global_scale_of(q)}
        found |= {"input_scale": input_scale, "input_zero_point": input_zero_point}
        return {suffix: each for suffix, each in found.items() if each is not None}
