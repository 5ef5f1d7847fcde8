"""Which convention a checkpoint is written in, and which layers it then holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fewbits._checkpoints.encoders import ENCODERS, Encoder, Harm, Obstacle, Scheme
from fewbits._checkpoints.sites import Site
from fewbits._formats import ELEMENTS, Format, as_format, has_global_scale, with_blocks
from fewbits._ops.gemm.pairing import K_BLOCK_UNIT
from fewbits.nn._recipes import NAMED, describe
from fewbits.nn._survey import list_reasons

_ENOUGH = 0.75  # of the weights. A recipe that reaches less is refused if another one would do


class Choice(NamedTuple):
    encoder: Encoder
    schemes: dict[str, Scheme]  # of the sites that it holds
    obstacles: dict[str, Obstacle]  # of any site that has one
    size: int  # the weights that it holds

    def reasons(self, held: bool) -> dict[str, str]:
        return {name: each.reason for name, each in self.obstacles.items() if (name in self.schemes) == held}


def for_recipe(sites: Sequence[Site], recipe: str, portable: bool) -> Choice:
    """What quantizes the most. If `portable`, that is of what transformers reads as we do."""
    best, total = _best(sites, recipe, portable), sum(site.size for site in sites)
    if best.size < _ENOUGH * total:
        nearest = _nearest(sites, _named(recipe), _ENOUGH * total if best.size else 1, portable)
        if nearest or not best.size:
            remedies = [f"The nearest recipe that works is {nearest}"] if nearest else []
            if best.size:
                remedies.append("--skip leaves those layers unquantized")
            if portable and _best(sites, recipe, False).size > best.size:
                remedies.append("--no-portable writes them regardless of transformers")
            share = f"{1 - best.size / total:.0%} of the weights"
            raise ValueError(
                ". ".join([f"{recipe} cannot be written for {share}: {list_reasons(best.reasons(False))}", *remedies])
            )
    return best


def for_layers(sites: Sequence[Site], schemes: dict[str, Scheme], portable: bool) -> Choice:
    """What holds every one of these layers, exactly as it is."""
    distinct, tolerated = list(dict.fromkeys(schemes.values())), Harm.FAILS if portable else Harm.MISREAD
    able = [each for each in ENCODERS if all(map(each.holds, distinct)) and (each.mixes or len(distinct) == 1)]
    choices = [_choice(each, sites, schemes, tolerated) for each in able]
    best = max(choices, key=_merit, default=None)
    if best is not None and len(best.schemes) == len(sites):
        return best
    formats = "; ".join(describe(each.weight, each.activation) for each in distinct)
    lines = [f"no public convention holds {formats}" + (f" for {list_reasons(best.reasons(False))}" if best else "")]
    if nearest := _nearest(sites, distinct[0], sum(site.size for site in sites), True):
        lines.append(f"The nearest recipe that works is {nearest}")
    if best is not None and best.size:
        lines.append("A recipe that skips those layers can be saved")
    if any(len(_choice(each, sites, schemes, Harm.MISREAD).schemes) == len(sites) for each in able):
        lines.append("portable=False writes them regardless of transformers, and fewbits.load reads them")
    raise ValueError(". ".join(lines))


def _best(sites: Sequence[Site], recipe: str, portable: bool) -> Choice:
    choices = [
        _choice(encoder, sites, {site.name: scheme for site in sites}, 0 if portable else Harm.MISREAD)
        for scheme in _variants(sites, _named(recipe), portable)
        for encoder in ENCODERS
        if encoder.holds(scheme)
    ]
    return max(choices, key=_merit)


def _variants(sites: Sequence[Site], scheme: Scheme, portable: bool) -> Iterator[Scheme]:
    """The recipe's own scheme and, where its readers need that, the same weights with smaller groups of inputs."""
    weight, activation = scheme[:2]
    if has_global_scale(weight):  # only compressed-tensors' way is read by transformers
        yield Scheme(replace(weight, divide_global=True), activation and replace(activation, divide_global=True))
        return
    yield scheme
    if portable and activation is not None and activation == as_format("fp8_1x128"):
        group = math.gcd(128, *(site.parts[0].shape[1] for site in sites if not site.experts))
        yield Scheme(weight, with_blocks(activation, (1, max(group, K_BLOCK_UNIT))))


def _choice(encoder: Encoder, sites: Sequence[Site], schemes: dict[str, Scheme], tolerated: int) -> Choice:
    held, obstacles, size = {}, {}, 0
    for site in sites:
        scheme = schemes[site.name]
        found = Obstacle(Harm.IMPOSSIBLE, site.obstacle) if site.obstacle else encoder.obstacle(site, scheme)
        if found is not None:
            obstacles[site.name] = found
        if found is None or found.harm <= tolerated:
            held[site.name], size = scheme, size + site.size
    return Choice(encoder, held, obstacles, size)


def _merit(choice: Choice) -> tuple[int, int]:
    """Among equals the first is taken."""
    return choice.size, -max(
        (each.harm for name, each in choice.obstacles.items() if name in choice.schemes), default=0
    )


def _nearest(sites: Sequence[Site], wanted: Scheme, size: float, portable: bool) -> str | None:
    def traits(weight: Format, activation: Format | None) -> tuple[object, ...]:
        element = ELEMENTS[weight.element]
        return element.bits, activation is None, element.name, weight.scale == "e8m0"

    def distance(name: str) -> list[bool]:
        return [ours != theirs for ours, theirs in zip(traits(*wanted[:2]), traits(*_named(name)[:2]), strict=True)]

    others = [name for name in sorted(NAMED, key=distance) if _named(name)[:2] != wanted[:2]]
    return next((name for name in others if _best(sites, name, portable).size >= size), None)


def _named(recipe: str) -> Scheme:
    weight, activation = NAMED[recipe]
    return Scheme(as_format(weight), None if activation is None else as_format(activation))
