"""Where the layers that can be quantized lie among the tensors of a checkpoint.

transformers renames tensors as it loads them, and stacks experts that are stored one by one. Its own rules are asked.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.conventions.readers import (
    is_served_apart,
    joined_layers,
    passed_over_by_fp8,
    read_by_initialisers,
)
from fewbits._checkpoints.folder.shards import Misfit, check_fit
from fewbits.nn._convert.survey import Survey, is_transposed
from fewbits.nn._experts.float_experts import FloatExperts, holds_experts, is_llama4

Shapes = Mapping[str, tuple[int, ...]]
_SUFFIXES = ("weight", "weight_scale", "weight_packed")


class Part(NamedTuple):
    """A linear layer's matrix, or the gate, up or down of every expert."""

    parameter: str  # its name in the model
    shape: tuple[int, int]  # [N, K]
    rows: slice  # of the parameter's matrices, once those are [N, K]
    stems: tuple[str, ...]  # what each matrix is written as, without ".weight"; none if transformers has no such name


class Site(NamedTuple):
    """A linear layer or a module of experts."""

    name: str
    parts: tuple[Part, ...]
    transposed: bool  # whether the parameters are [K, N]
    experts: int = 0
    biased: bool = False  # whether experts have biases
    gpt_oss: bool = False
    rebuilt: bool = False  # whether they are experts that transformers makes linear layers of, for compressed-tensors
    served_apart: bool = False  # whether vLLM reads them one by one, and transformers only unquantized
    head: bool = False  # whether it is the output head or the input embedding
    table: bool = False  # whether it is an embedding
    joined: tuple[str, ...] = ()  # the sites that a server holds in one matrix with it, itself included
    passed_over: bool = False  # whether transformers would not apply its scales in Hugging Face's fp8
    initialised: bool = False  # whether transformers asks for its `weight` while it loads the model
    unshared: bool = False  # whether it is quantized already, and the matrices that are joined differ in global scales
    inexact: bool = False  # likewise, with a global scale that has no exact reciprocal
    tiny: bool = False  # likewise, with scales that the model's dtype would round away
    straddled: bool = False  # whether the gate and up are one part, since quantized blocks span them
    beside_rebuilt: bool = False  # whether the model has such experts that stay unquantized
    beside_rearranged: bool = False  # whether it has weights that transformers cuts or joins, other than by stacking
    beside_cut: bool = False  # whether it cuts one `weight` into several, which none of its quantizers can follow
    obstacle: str | None = None  # why no public convention can hold it
    unreachable: bool = False  # whether that also keeps the command from reading its weights
    classes: tuple[str, ...] = ()  # the names of classes that mean this layer alone

    @property
    def size(self) -> int:
        return max(self.experts, 1) * sum(part.shape[0] * part.shape[1] for part in self.parts)

    @property
    def target(self) -> str:
        """How compressed-tensors is told of it."""
        return f"re:{re.escape(self.name)}\\..*" if self.experts else self.name

    def stem(self, expert: int, number: int) -> str:
        """Experts that transformers knows only fused get the names that they have in most other models."""
        stems, names = self.parts[number].stems, ("gate", "up", "down")[-len(self.parts) :]
        return stems[expert] if stems else f"{self.name}.{expert}.{names[number]}_proj"


def is_in_body(model: Any, name: str) -> bool:
    """Whether a tensor is one that every class of the model has, whatever its head."""
    body = model.base_model_prefix + "." if model.base_model is not model else ""
    return name.startswith(body) and "pooler" not in name.split(".")


class Keys:
    """The tensors of a checkpoint, by the parameters of a model on the meta device that they become."""

    def __init__(self, model: Any, shapes: Shapes) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self.model, self.shapes, self._state = model, shapes, model.state_dict()
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.whole: dict[str, str] = {}  # those stored as the model holds them
        self.turnable: set[str] = set()  # those of them that may be stored with their last two axes swapped
        self.rearranged: set[str] = set()
        self._rearranges_weights = False
        self.foreign: list[str] = []  # tensors that the model does not have
        pieces: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key in sorted(shapes, key=_in_natural_order):
            target, pattern = self._renamed(key)
            rule: Any = pattern and next(each for each in self._converters if pattern in each.source_patterns)
            if target not in self._state:
                self.foreign.append(key)
            elif not rule or pattern is None or _turns(rule):
                self.turnable.update([target] if rule else [])
                if self.whole.setdefault(target, key) != key:
                    raise ValueError(f"the tensors {self.whole[target]!r} and {key!r} are both the model's {target}")
            elif _stacks(rule):
                pieces[target][rule.source_patterns.index(pattern)].append(key)
            else:
                self._rearranges_weights |= pattern.rstrip("$").endswith(".weight")
                self.rearranged.update(target.replace(rule.target_patterns[0], each) for each in rule.target_patterns)
        # For each parameter, a list of its gates, ups or downs; or two lists, which lie side by side in it.
        self.stacked = {target: [each[i] for i in sorted(each)] for target, each in pieces.items()}

    @classmethod
    def usual(cls, model: Any) -> "Keys":
        """Those that `save_pretrained` gives the model."""
        return cls(model, {key: tuple(each.shape) for key, each in as_saved(model, model.state_dict()).items()})

    @property
    def are_converted(self) -> bool:
        """Whether transformers stacks, cuts or joins any weights of this model as it loads them."""
        return bool(self.stacked or self._usual.stacked or self._rearranges_weights)

    @property
    def is_entered_sideways(self) -> bool:
        """Whether its parts run without a call of the model: an encoder in `generate`, or sentence-transformers'."""
        return self.model.config.is_encoder_decoder or not self.model.can_generate()

    def check(self, whole: bool = True) -> None:
        """transformers would fill whatever is missing with random numbers. Unless `whole`, that may be a new head."""

        def matters(name: str) -> bool:
            return whole or is_in_body(self.model, name)

        stored = {*self.whole, *self.stacked, *self.rearranged}
        aliases: dict[int, list[str]] = defaultdict(list)
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            aliases[id(parameter)].append(name)
        optional = self.model._keys_to_ignore_on_load_missing or ()
        for names in (names for names in aliases.values() if matters(names[0])):
            if stored.isdisjoint(names) and not any(re.search(pattern, names[0]) for pattern in optional):
                raise Misfit(f"the tensor {names[0]!r}, which the config calls for, is missing")
        for target, key in (each for each in self.whole.items() if matters(each[0])):
            wanted = self._state[target]
            check_fit(f"the tensor {key!r}", self.shapes[key], (wanted.mT if self.is_turned(target) else wanted).shape)
        for target, lists in self.stacked.items():
            experts, rows, *rest = self._state[target].shape
            for keys in lists:
                if len(keys) != experts:
                    message = f"there are {len(keys)} tensors like {keys[0]!r}; there must be {experts}"
                    raise Misfit(message, (len(keys), experts))
                for key in keys:
                    check_fit(f"the tensor {key!r}", self.shapes[key], (rows // len(lists), *rest))

    def is_turned(self, parameter: str) -> bool:
        return parameter in self.turnable and self.shapes[self.whole[parameter]] != self._state[parameter].shape

    def target(self, key: str) -> str:
        """The model's name for a tensor, whether or not the checkpoint has it."""
        return self._renamed(key)[0]

    def has(self, key: str) -> bool:
        """Whether the model has a place for a tensor, whether or not the checkpoint has it."""
        return self.target(key) in self._state

    def sources(self, parameter: str) -> list[str]:
        if parameter in self.whole:
            return [self.whole[parameter]]
        return [key for keys in self.stacked.get(parameter, ()) for key in keys]

    def sites(self, found: Survey) -> list[Site]:
        """In the model's order. An embedding stands for the layers that share its weight."""
        uses = Counter(id(each) for _, each in self.model.named_parameters(remove_duplicate=False))
        sites, rebuilt = (
            [],
            any(is_llama4(each) for name, each in self.model.named_modules() if name not in found.experts),
        )
        widths = {
            name: each.get_parameter("weight").shape[not is_transposed(each)] for name, each in found.linear.items()
        }
        joined, initialised = joined_layers(self.model, widths), read_by_initialisers(self.model, found.linear)
        cut = any(
            len(rule.target_patterns) > 1 and all(each.endswith(".weight") for each in rule.source_patterns)
            for rule in self._converters
        )
        passed_over = passed_over_by_fp8(self.model, {*found.linear, *found.experts})
        tables = [each for each in self.model.modules() if isinstance(each, torch.nn.Embedding)]
        holders = {id(each.weight): each for each in tables[::-1] if each in found.linear.values()}
        for name, module in self.model.named_modules():
            holder = holders.get(id(module._parameters.get("weight")))
            if (name in found.linear or name in found.experts) and holder in (None, module):
                site = self._linear(name, module) if name in found.linear else self._experts(name, found.experts[name])
                site = site._replace(head=name in found.head, table=holder is not None)
                site = site._replace(classes=("Embedding",) if tables == [module] else ())
                if site.table and uses[id(module.weight)] > 1:
                    site = site._replace(obstacle="other readers cannot tie a quantized embedding")
                elif any(uses[id(each)] > 1 for each in module.parameters()):
                    site = site._replace(obstacle="the weight is shared between layers", unreachable=True)
                elif not all(self.sources(part.parameter) for part in site.parts):
                    site = site._replace(obstacle="transformers rearranges the weight as it loads it", unreachable=True)
                site = site._replace(
                    joined=joined.get(name, (name,)), passed_over=name in passed_over, initialised=name in initialised
                )
                sites.append(
                    site._replace(beside_rebuilt=rebuilt, beside_cut=cut, beside_rearranged=self._rearranges_weights)
                )
        return sites

    def plain(self, quantized: set[str], spare: Shapes) -> list[str]:
        """Every name by which a reader may know a layer that it could take for a quantized one."""
        names = []
        for name, module in self.model.named_modules(remove_duplicate=False):
            weight = module._parameters.get("weight")
            linear = weight is not None and weight.ndim == 2 and not isinstance(module, torch.nn.Embedding)
            if name not in quantized and (linear or holds_experts(module)):
                keys = [key for own in module._parameters for key in self.sources(f"{name}.{own}")]
                names += [name, *(key.removesuffix(".weight") for key in keys if key.endswith(".weight"))]
        names += [
            key.removesuffix(".weight") for key, shape in spare.items() if key.endswith(".weight") and len(shape) == 2
        ]
        names += [key.rpartition(".")[0] for key, shape in spare.items() if key.endswith("_proj") and len(shape) == 3]
        if self.model.base_model is self.model:
            names.append("lm_head")  # which a class with a head ties to the embedding
        taken = {each for name in quantized for each in self.spellings(name)}
        text = " ".join(taken)
        for other in [each for name in names for each in self.spellings(name)[1:] if each not in taken]:
            # Some readers match a part of a name, so one that lies within a quantized layer's is anchored.
            names += [f"{other}$", f"re:{other}$"] if other in text else [other]
        return list(dict.fromkeys(names))

    def spellings(self, name: str) -> list[str]:
        """A layer's name, then those in other classes for the folder: with or without a head, or of text alone."""
        prefix = f"{self.model.base_model_prefix}."
        found = [name, name.replace("language_model.", "", 1)]
        is_base = self.model.base_model is self.model and prefix != "."
        found += [prefix + each if is_base else each.removeprefix(prefix) for each in found]
        return list(dict.fromkeys(each for each in found if each == name or f"{each}.weight" not in self._state))

    def _linear(self, name: str, module: Any) -> Site:
        stem = self.whole.get(f"{name}.weight", name).removesuffix(".weight")
        if any(self._stem_renamed(stem, suffix) != name for suffix in _SUFFIXES):
            stem = name  # a rule that spells out ".weight" would leave the scales behind
        transposed = is_transposed(module)
        rows, columns = (module.weight.mT if transposed else module.weight).shape
        obstacle = "no public convention has GPT-2's Conv1D" if transposed else None
        part = Part(f"{name}.weight", (rows, columns), slice(None), (stem,))
        return Site(name, (part,), transposed, obstacle=obstacle)

    def _experts(self, name: str, found: FloatExperts) -> Site:
        first, down, weights = f"{name}.{found.first}", f"{name}.down_proj", found.weights()
        named = self if first in self.stacked else self._usual
        lists = [*named.stacked.get(first, ()), *named.stacked.get(down, ())]
        if len(lists) != len(weights) or found.transposed or found.halves[0].step:
            lists = [[]] * len(weights)
        places = [*((first, half) for half in found.halves), (down, slice(None))]
        parts = [
            Part(
                parameter, (weight.shape[1], weight.shape[2]), rows, tuple(key.removesuffix(".weight") for key in keys)
            )
            for (parameter, rows), weight, keys in zip(places, weights, lists, strict=True)
        ]
        gpt_oss = type(found.module).__name__ == "GptOssExperts"
        site = Site(name, tuple(parts), found.transposed, len(weights[0]), found.biased, gpt_oss)
        return site._replace(rebuilt=found.is_dense, served_apart=not lists[0] and is_served_apart(found.module))

    @cached_property
    def _usual(self) -> "Keys":
        return Keys.usual(self.model)

    def _renamed(self, key: str) -> tuple[str, str | None]:
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        target, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._state)
        return (key, None) if target not in self._state and key in self._state else (target, pattern)

    def _stem_renamed(self, stem: str, suffix: str) -> str:
        """The base model's prefix comes and goes by whether the model has the tensor, as it will once quantized."""
        target, prefix = self._renamed(f"{stem}.{suffix}")[0].removesuffix(f".{suffix}"), self.model.base_model_prefix
        spellings = (target, f"{prefix}.{target}", target.removeprefix(f"{prefix}."))
        return next((each for each in spellings if f"{each}.weight" in self._state), target)


def as_saved(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Under the names, and in the pieces, of the model's published checkpoints."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, state)


def matrices(site: Site) -> Iterator[tuple[int, int]]:
    """The number of each expert and of each of its parts."""
    return ((expert, part) for expert in range(max(site.experts, 1)) for part in range(len(site.parts)))


def _turns(rule: Any) -> bool:
    """Whether it transposes the matrices of experts, unless they have the model's shape already."""
    steps = [(type(step).__name__, *map(vars(step).get, ("dim0", "dim1", "check_dims"))) for step in rule.operations]
    return steps == [("Transpose", 1, 2, True)]


def _stacks(rule: Any) -> bool:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
    weights = all(pattern.rstrip("$").endswith(".weight") for pattern in rule.source_patterns)
    return weights and steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def _in_natural_order(key: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 0, part) for part in key.split(".")]
