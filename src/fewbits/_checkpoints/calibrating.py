"""Calibrating a checkpoint, whose blocks are read from its files as they are needed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.contents import stand_in
from fewbits._checkpoints.conventions.choosing import Choice
from fewbits._checkpoints.conventions.restating import Matrix
from fewbits._checkpoints.folder.shards import Shards, called, read_plain
from fewbits._checkpoints.folder.sources import Source
from fewbits._checkpoints.journal import Journal
from fewbits._checkpoints.loading import from_state
from fewbits._checkpoints.model.sites import Keys, Site
from fewbits._qtensor import Calibrated
from fewbits.nn._calibration.batches import as_batches, check_causal, keyword_batches, window_of
from fewbits.nn._calibration.calibrate import Calibration
from fewbits.nn._calibration.staging import Rounded
from fewbits.nn._convert.joined import check_quantizable
from fewbits.nn._convert.survey import survey
from fewbits.nn._layer import layer_called
from fewbits.nn._recipes import Recipe

HELD_OUT = 4  # windows, or fewer of a short text


class Text(NamedTuple):
    """What to calibrate on, and how to judge the result."""

    windows: torch.Tensor | None  # [windows, tokens], with those to hold out. None has the model sample them
    tokens: int  # to calibrate on, at most
    seed: int
    # From the original's logits, another model's, and their tokens.
    score: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], dict[str, float]]


class Checkpoint(NamedTuple):
    source: Source
    shards: Shards
    keys: Keys
    sites: Sequence[Site]  # that the recipe takes, whether or not the convention holds them
    dtype: torch.dtype
    files: Sequence[Path]  # that it is read from


def calibrate_checkpoint(
    checkpoint: Checkpoint, recipe: Recipe, choice: Choice, text: Text, device: torch.device, folder: Path
) -> tuple[Journal, dict[str, Any]]:
    """The layers that the choice holds, kept in `folder`, and a report. It goes on from what a killed run left."""
    check_causal(checkpoint.keys.model, "calibrate it on your own batches, with fewbits.convert")
    model, fetch = _streamed(checkpoint)
    found = survey(model, recipe)
    held = {id(model.get_submodule(site.name)._parameters.get("weight")) for site in choice.sites if site.table}
    found = found._replace(
        linear={name: each for name, each in found.linear.items() if name in choice.meant or id(each.weight) in held},
        experts={name: each for name, each in found.experts.items() if name in choice.meant},
    )
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in checkpoint.files]
    asked = None if text.windows is None else text.windows.tolist(), text.tokens, text.seed, device.type
    versions = [version(each) for each in ("fewbits", "torch", "transformers")]
    done = Journal(folder, (files, recipe, choice.meant, asked, versions))
    with Calibration(model, found, recipe, device, fetch) as job:
        length = window_of(model.config)
        if (windows := done.text if text.windows is None else text.windows) is None:
            windows = done.text = job.sample(text.tokens + HELD_OUT * length, text.seed)
        count = min(-(-text.tokens // length), len(windows) - min(max(len(windows) // 8, 1), HELD_OUT))
        job.run(as_batches(model, keyword_batches(windows[:count], device)), text.seed, done)
        for site in choice.sites:
            if choice.meant[site.name].static and not isinstance(done[site.name].inputs[0], Calibrated):
                raise ValueError(
                    f"text gives {layer_called(site.name)} no input but zeros, if any, so that has no scale; use --skip"
                )
        tokens = windows[count : count + HELD_OUT]
        (batch,) = as_batches(model, [{"input_ids": tokens}])
        original, scores = job.stage.run(batch).logits, {}
        for name, layers in (("nearest", _Nearest(job)), ("calibrated", done)):
            job.stage.forget()
            scores[name] = text.score(original, job.stage.run(batch, layers).logits, tokens.to(device))
    counts = {"tokens": count * length, "held_out_tokens": tokens.numel(), "resumed_layers": done.resumed}
    return done, {"sampled": text.windows is None, "seed": text.seed, **counts, **scores}


def matrix_of(layer: Rounded, site: Site, expert: int, number: int) -> Matrix:
    q, to = layer.weights[number], layer.inputs[-1 if number == len(site.parts) - 1 else 0]
    scale = (to.global_scale or to.scale) if isinstance(to, Calibrated) else None
    return Matrix(q[expert] if site.experts else q, None if scale is None else torch.tensor(scale, dtype=torch.float32))


class _Nearest(Mapping[str, Rounded]):
    """Every layer rounded to nearest, when it is asked for."""

    def __init__(self, job: Calibration) -> None:
        self._job = job

    def __getitem__(self, name: str) -> Rounded:
        return self._job.without_data(name, searching=False)

    def __contains__(self, name: object) -> bool:
        return name in self._job.stage.layers

    def __iter__(self) -> Iterator[str]:
        return iter(self._job.stage.layers)

    def __len__(self) -> int:
        return len(self._job.stage.layers)


def _streamed(checkpoint: Checkpoint) -> tuple[Any, Callable[[str], torch.Tensor | None]]:
    """The model with stand-ins for the weights of its body, and what reads each of those."""
    source, shards, keys, sites, dtype, _ = checkpoint
    names = {part.parameter for site in sites if not site.head and not site.unreachable for part in site.parts}
    absent = {*keys.foreign, *(key for name in names for key in keys.sources(name))}
    state = {key: read_plain(shards, key) for key in shards if key not in absent}
    state |= {name: stand_in(keys.model.get_parameter(name).shape, dtype) for name in names}
    model = from_state(keys.model, state, dtype, source)
    dtypes, checked = {name: model.get_parameter(name).dtype for name in names}, set[str]()

    def read(key: str) -> torch.Tensor:
        tensor = shards.read(key)
        if key not in checked:
            check_quantizable(called(shards, key), tensor)
            checked.add(key)
        return tensor

    def fetch(name: str) -> torch.Tensor | None:
        if name not in names:
            return None
        tensor = stacked(keys.stacked[name], read) if name in keys.stacked else read(keys.whole[name])
        return (tensor.mT.contiguous() if keys.is_turned(name) else tensor).to(dtypes[name])

    return model, fetch


def stacked(lists: list[list[str]], read: Callable[[str], torch.Tensor]) -> torch.Tensor:
    """A parameter of experts, from the keys that `Keys.stacked` has for it."""
    whole = None
    for half, keys in enumerate(lists):
        for expert, key in enumerate(keys):
            piece = read(key)
            whole = piece.new_empty(len(keys), len(lists), *piece.shape) if whole is None else whole
            whole[expert, half] = piece
    assert whole is not None
    return whole.flatten(1, 2)
