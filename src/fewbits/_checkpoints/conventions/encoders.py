"""Writing a convention: what it can hold, its tensors, and its part of config.json. `methods/` has the subclasses."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.conventions.restating import Matrix, Scheme, divides_otherwise
from fewbits._checkpoints.model.sites import Site, matrices
from fewbits._checkpoints.output.writing import Bundles
from fewbits._formats import (
    WHOLE,
    Format,
    axis_blocks,
    raw,
)
from fewbits._qtensor import QTensor

Matrices = Callable[[int, int], Matrix]  # of an expert and a part


class Harm(IntEnum):
    UNSERVED = 1  # vLLM raises an error
    SERVERS_ONLY = 2  # transformers would raise an error or misread it
    PRIVATE = 3  # other readers might misread it
    IMPOSSIBLE = 4


class Obstacle(NamedTuple):
    harm: Harm
    reason: str
    unserved: bool = False  # whether vLLM would raise an error besides


FUSED = Obstacle(Harm.PRIVATE, "transformers loses the scales of this model's experts, which it stores in one tensor")
SPANNED = Obstacle(Harm.IMPOSSIBLE, "a scale would span the gate and up, which are stored in one tensor")
BIASED = Obstacle(Harm.IMPOSSIBLE, "only gpt-oss's MXFP4 has experts with biases")
_UNSHARED = Obstacle(Harm.PRIVATE, "servers join it with a matrix that has another global scale")


class Encoder:
    name: str
    mixes = False  # whether layers may differ in their schemes

    def holds(self, scheme: Scheme) -> bool:
        raise NotImplementedError

    def packs(self, scheme: Scheme) -> bool:
        """Whether a layer has `weight_packed` in place of `weight`."""
        return False

    def obstacles(
        self, sites: Sequence[Site], meant: dict[str, Scheme], written: dict[str, Scheme]
    ) -> dict[str, Obstacle]:
        """The worst of each site that has any."""
        found = {}
        for site in sites:
            own = list(self._obstacles(site, written[site.name]))
            if site.obstacle:
                own.append(Obstacle(Harm.IMPOSSIBLE, site.obstacle))
            if site.beside_cut:
                own.append(Obstacle(Harm.PRIVATE, "transformers reads no quantized checkpoint of this model"))
            if site.table and not self.mixes:
                own.append(Obstacle(Harm.IMPOSSIBLE, f"{self.name} has no quantized embedding"))
            if site.unshared:
                own.append(_UNSHARED)
            if site.inexact and any(map(divides_otherwise, meant[site.name][:2], written[site.name][:2])):
                own.append(
                    Obstacle(Harm.IMPOSSIBLE, "its global scale is no power of two, so it has no exact reciprocal")
                )
            if own:
                worst = max(own, key=lambda each: each.harm)
                found[site.name] = worst._replace(unserved=any(each.harm == Harm.UNSERVED for each in own))
        return found

    def _obstacles(self, site: Site, scheme: Scheme) -> Iterator[Obstacle]:
        raise NotImplementedError

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        """From the scheme of each name in `Site.targets`, and the names of the layers that are not quantized."""
        raise NotImplementedError

    def matrix(self, matrix: Matrix, scheme: Scheme, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """By what follows its stem. `dtype` is the model's."""
        raise NotImplementedError

    def bundles(self, site: Site, scheme: Scheme, get: Matrices, dtype: torch.dtype) -> Bundles:
        for expert, number in matrices(site):
            stem = site.stem(expert, number)
            yield {f"{stem}.{suffix}": each for suffix, each in self.matrix(get(expert, number), scheme, dtype).items()}


def block_of(format: Format) -> tuple[int, int]:
    rows, columns = axis_blocks(format, 2)
    return rows, columns


def is_plain(format: Format, element: str) -> bool:
    """Whether a reader that knows the element, the block and the kind of scale would quantize alike."""
    if format.element != element:
        return False
    return format == Format(element, format.block, scale=format.scale, zero_point=format.zero_point is True)


def is_mx(format: Format, element: str) -> bool:
    return (format.element, format.scale, block_of(format)) == (element, "e8m0", (1, 32))


def is_followed(site: Site) -> bool:
    """Whether the rows of another matrix come after its first in what a reader joins."""
    return len(site.parts) == 3 or site.name in site.joined[:-1]


def partial_groups(site: Site, group: int) -> Iterator[Obstacle]:
    for part in site.parts:
        if group != WHOLE and part.shape[1] % group:
            yield Obstacle(Harm.IMPOSSIBLE, f"rows of {part.shape[1]} do not divide into groups of {group}")


def fused_parameters(site: Site, get: Matrices) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """The data and the scales of each parameter, as [E, N, ...] with its rows in the model's order."""
    for parameter in dict.fromkeys(part.parameter for part in site.parts):
        numbers = [number for number, part in enumerate(site.parts) if part.parameter == parameter]
        axis, whole = 1 if site.parts[numbers[0]].rows.step else 0, []
        for expert in range(site.experts):
            pieces = [(q.data, q.scale) for q in (get(expert, number).weight for number in numbers)]
            for place, halves in enumerate(zip(*pieces, strict=True)):
                joined = torch.stack([raw(half) for half in halves], axis).flatten(0, 1)
                if not expert:
                    whole.append(torch.empty(site.experts, *joined.shape, dtype=halves[0].dtype, device="cpu"))
                raw(whole[place])[expert] = joined
        yield parameter, whole[0], whole[1]


def global_scale_of(q: QTensor) -> torch.Tensor:
    assert q.global_scale is not None
    scales = q.global_scale.unique()
    if len(scales) != 1:
        raise ValueError(f"a matrix has {len(scales)} global scales; every convention has one")
    return scales
