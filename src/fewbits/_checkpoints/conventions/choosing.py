"""Which convention a checkpoint is written in, and which layers it then holds."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.conventions import notes
from fewbits._checkpoints.conventions.encoders import Encoder, Harm, Matrices, Obstacle
from fewbits._checkpoints.conventions.methods.compressed_tensors import CompressedTensors
from fewbits._checkpoints.conventions.methods.fp8 import BlockFp8
from fewbits._checkpoints.conventions.methods.gpt_oss import GptOss
from fewbits._checkpoints.conventions.methods.modelopt import ModelOpt
from fewbits._checkpoints.conventions.methods.verbatim import Verbatim
from fewbits._checkpoints.conventions.readers import is_misnamed
from fewbits._checkpoints.conventions.restating import WEIGHTS_ONLY, Matrix, Scheme, restated, stated
from fewbits._checkpoints.model.sites import Keys, Shapes, Site
from fewbits._checkpoints.output.writing import Bundles
from fewbits._checkpoints.ties import is_untied, untied_settings
from fewbits._checks import FLOATS
from fewbits._formats import ELEMENTS, Format, as_format
from fewbits.nn._convert.survey import list_reasons
from fewbits.nn._recipes import NAMED, NEARLY_ALL, Recipe, describe

_ENCODERS = (BlockFp8(), CompressedTensors(), GptOss(), ModelOpt(), Verbatim())
_ENOUGH = 0.75  # of the weights. A recipe that reaches less is refused if another one would do
_BLOCKS = (None, 64, 32, 16, WEIGHTS_ONLY)


class Choice(NamedTuple):
    encoder: Encoder
    sites: list[Site]  # that it holds
    meant: dict[str, Scheme]  # of those
    written: dict[str, Scheme]  # the same weights, as the convention states them
    obstacles: dict[str, Obstacle]  # of any site that has one

    @property
    def size(self) -> int:
        return sum(site.size for site in self.sites)

    @property
    def harm(self) -> int:
        return max((each.harm for name, each in self.obstacles.items() if name in self.meant), default=0)

    @property
    def packs_experts(self) -> bool:
        """Then transformers finds unquantized experts only if they are stacked."""
        return any(site.experts and self.encoder.packs(self.written[site.name]) for site in self.sites)

    def reasons(self, held: bool) -> dict[str, str]:
        return {name: each.reason for name, each in self.obstacles.items() if (name in self.meant) == held}

    def bundles(self, site: Site, get: Matrices, dtype: torch.dtype) -> Bundles:
        def written(expert: int, number: int) -> Matrix:
            return restated(get(expert, number), self.meant[site.name], self.written[site.name])

        return self.encoder.bundles(site, self.written[site.name], written, dtype)

    def settings(
        self, settings: dict[str, Any], keys: Keys, dtype: torch.dtype, spare: Shapes, noted: Sequence[str]
    ) -> dict[str, Any]:
        """config.json, from that of the unquantized model.

        `spare` has the shapes of unquantized tensors that the model lacks. `load` is told of those that are `noted`.
        """
        # compressed-tensors decodes these formats to bfloat16, so transformers runs them in no other dtype.
        narrows = isinstance(self.encoder, CompressedTensors) and self.harm < Harm.SERVERS_ONLY
        narrows &= dtype != torch.bfloat16 and any(
            each.weight.scale in ("e8m0", "e4m3") for each in self.written.values()
        )
        dtypes = dict.fromkeys(
            {"dtype", "torch_dtype"} & settings.keys() or ["dtype"], FLOATS[torch.bfloat16 if narrows else dtype]
        )
        config = self.config(keys, spare, noted, dtype if narrows else None)
        if is_untied(keys.model):
            settings, config = untied_settings(settings), notes.tied(config)
        return settings | dtypes | {"quantization_config": config}

    def config(
        self, keys: Keys, spare: Shapes, noted: Sequence[str] = (), dtype: torch.dtype | None = None
    ) -> dict[str, Any]:
        schemes = {
            site._replace(name=name).target: self.written[site.name]
            for site in self.sites
            for name in keys.spellings(site.name)
        }
        config = self.encoder.config(schemes, keys.plain(set(self.meant), spare))
        if isinstance(self.encoder, CompressedTensors):
            config = self.encoder.with_head(config, [site for site in self.sites if site.head])
        if isinstance(self.encoder, CompressedTensors) and keys.are_converted and not self.packs_experts:
            config = self.encoder.with_plain_decoding(config)
        is_asked = any(site.initialised and self.encoder.packs(self.written[site.name]) for site in self.sites)
        # peft, too, asks for the weight of a layer before its first call.
        is_asked |= all(self.encoder.packs(each) and each.activation is None for each in self.written.values())
        is_early = isinstance(self.encoder, CompressedTensors) and (is_asked or keys.is_entered_sideways)
        if is_early and len(set(schemes.values())) == 1 and not any(map(is_misnamed, self.meant)):
            # transformers would decode the weights when the model is first called. This has it done while loading.
            config |= {"dequantize": True}
        as_stated = self.meant == self.written and not isinstance(self.encoder, Verbatim)
        config = notes.noted(config, {} if as_stated else self.meant, noted, dtype)
        if self.harm == Harm.PRIVATE:
            return notes.sealed(config)
        # transformers stops at the shapes of ModelOpt's tensors.
        is_open = self.harm < Harm.SERVERS_ONLY or not isinstance(self.encoder, CompressedTensors)
        return config if is_open else notes.for_servers(config)


def schemes_of(sites: Sequence[Site], recipe: Recipe, static: bool = False) -> dict[str, Scheme]:
    head = None if recipe.head is None else Scheme(recipe.head, None)
    return {site.name: (site.head and head) or Scheme(recipe.weight, recipe.activation, static) for site in sites}


def for_recipe(sites: Sequence[Site], recipe: str, schemes: dict[str, Scheme], portable: bool | None) -> Choice:
    """What quantizes the most. If `portable`, that is of what transformers reads as we do. `recipe` is for messages."""
    choices = _of_schemes(sites, schemes, portable)
    head = {site.name for site in sites if site.head}
    if not (whole := [each for each in choices if head <= each.meant.keys()]):
        reasons = max(choices, key=_merit).reasons(False)
        raise ValueError(
            f"the head cannot be written: {list_reasons({name: reasons[name] for name in reasons if name in head})}"
            + (". --no-portable may write it for fewbits.load" if portable is not False else "")
        )
    choices = whole
    best, total = max(choices, key=_merit), sum(site.size for site in sites)
    if best.size < _ENOUGH * total:
        nearest = _nearest(sites, _named(recipe), _ENOUGH * total if best.size else 1, portable)
        if nearest or not best.size:
            remedies = [f"The nearest recipe that works is {nearest}"] if nearest else []
            if best.size:
                remedies.append("--skip leaves those layers unquantized")
            if portable is not False and most(sites, schemes, False) > best.size:
                remedies.append("--no-portable writes them for fewbits.load, and transformers then refuses the folder")
            share = f"{1 - best.size / total:.0%} of the weights"
            raise ValueError(
                ". ".join([f"{recipe} cannot be written for {share}: {list_reasons(best.reasons(False))}", *remedies])
            )
    plain = (each for each in choices if each.encoder is best.encoder and not each.harm)
    return next((each for each in plain if portable is not False and each.size >= NEARLY_ALL * best.size), best)


def most(sites: Sequence[Site], schemes: dict[str, Scheme], portable: bool | None) -> int:
    """How many weights can be written."""
    return max(each.size for each in _of_schemes(sites, schemes, portable))


def for_layers(sites: Sequence[Site], schemes: dict[str, Scheme], portable: bool | None) -> Choice:
    """What holds every one of these layers, exactly as it is."""
    best = max(_choices(sites, schemes, [_tolerated(sites, portable)]), key=_merit, default=None)
    if best is not None and len(best.sites) == len(sites):
        return best
    distinct = list(dict.fromkeys(schemes.values()))
    formats = "; ".join(describe(each.weight, each.activation) for each in distinct)
    whose = "convention that transformers reads" if portable is not False else "convention"
    lines = [f"no {whose} holds {formats}" + (f" for {list_reasons(best.reasons(False))}" if best else "")]
    fresh = [site._replace(unshared=False, inexact=False) for site in sites]
    wanted = next((schemes[site.name] for site in sites if not site.head), distinct[0])
    if nearest := _nearest(fresh, wanted, sum(site.size for site in sites), portable or None):
        lines.append(f"The nearest recipe that works is {nearest}")
    if best is not None and (patterns := _skipping(best)):
        lines.append(f"A recipe with skip=[*Recipe.skip, {', '.join(map(repr, patterns))}] can be saved")
    if portable is not False and any(
        len(each.sites) == len(sites) for each in _choices(sites, schemes, [Harm.PRIVATE])
    ):
        lines.append("portable=False writes them for fewbits.load, and transformers then refuses the folder")
    raise ValueError(". ".join([*lines, "After fewbits.revert(model), it is saved unquantized"]))


def _skipping(choice: Choice) -> list[str]:
    """Patterns for the layers that it does not hold, unless they cover all."""

    def ending(name: str) -> str:
        parts = name.split(".")
        return ".".join(parts[-2:] if parts[-1].isdigit() else parts[-1:])

    patterns = list(dict.fromkeys(map(ending, choice.reasons(False))))
    return patterns if any(ending(name) not in patterns for name in choice.meant) else []


def _tolerated(sites: Sequence[Site], portable: bool | None) -> Harm:
    """None is portable, but for experts that transformers reads in no convention. They are most of their model."""
    if portable is None and any(site.served_apart for site in sites):
        return Harm.SERVERS_ONLY
    return Harm.PRIVATE if portable is False else Harm.UNSERVED


def _of_schemes(sites: Sequence[Site], schemes: dict[str, Scheme], portable: bool | None) -> list[Choice]:
    return list(_choices(sites, schemes, range(_tolerated(sites, portable) + 1)))


def _choices(sites: Sequence[Site], schemes: dict[str, Scheme], tolerances: Sequence[int]) -> Iterator[Choice]:
    """In the order of preference."""
    distinct = list(dict.fromkeys(schemes.values()))
    # Beside another scheme, transformers takes an embedding only if it is not packed, and vLLM only if it is.
    tables = {schemes[site.name] for site in sites if site.table and not schemes[site.name].weight.zero_point}
    unpacked = [CompressedTensors(tables)] if tables and max(tolerances) < Harm.SERVERS_ONLY else []
    for encoder in (*_ENCODERS, *unpacked):
        dividing = isinstance(encoder, CompressedTensors)
        forms = [tuple(stated(scheme, block, dividing) for scheme in distinct) for block in _BLOCKS]
        for form in [tuple(distinct)] if isinstance(encoder, Verbatim) else dict.fromkeys(forms):
            if all(map(encoder.holds, form)) and (encoder.mixes or len(set(form)) == 1):
                restate = dict(zip(distinct, form, strict=True))
                written = {name: restate[scheme] for name, scheme in schemes.items()}
                found = encoder.obstacles(sites, schemes, written)
                yield from (_choice(encoder, sites, schemes, written, found, each) for each in tolerances)


def _choice(
    encoder: Encoder,
    sites: Sequence[Site],
    meant: dict[str, Scheme],
    written: dict[str, Scheme],
    obstacles: dict[str, Obstacle],
    tolerated: int,
) -> Choice:
    left = {name for name, each in obstacles.items() if each.harm > tolerated}
    along = Obstacle(Harm.IMPOSSIBLE, "servers join it with a layer that is left")
    joined = {site.name: along for site in sites if site.name not in left and not left.isdisjoint(site.joined)}
    held = [site for site in sites if site.name not in left and site.name not in joined]
    meant, written = ({site.name: each[site.name] for site in held} for each in (meant, written))
    return Choice(encoder, held, meant, written, obstacles | joined)


def _merit(choice: Choice) -> tuple[int, int, bool]:
    """Among equals the first is taken."""
    unserved = any(each.unserved for name, each in choice.obstacles.items() if name in choice.meant)
    return choice.size, -choice.harm, not (unserved and choice.harm == Harm.SERVERS_ONLY)


def _nearest(sites: Sequence[Site], wanted: Scheme, size: float, portable: bool | None) -> str | None:
    def traits(weight: Format, activation: Format | None) -> tuple[object, ...]:
        element = ELEMENTS[weight.element]
        return element.bits, activation is None, element.name, weight.scale == "e8m0"

    def distance(name: str) -> list[bool]:
        return [ours != theirs for ours, theirs in zip(traits(*wanted[:2]), traits(*_named(name)[:2]), strict=True)]

    others = [name for name in sorted(NAMED, key=distance) if _named(name)[:2] != wanted[:2]]
    names = [site.name for site in sites]
    return next((name for name in others if most(sites, dict.fromkeys(names, _named(name)), portable) >= size), None)


def _named(recipe: str) -> Scheme:
    weight, activation = NAMED[recipe]
    return Scheme(as_format(weight), None if activation is None else as_format(activation))
