"""The quantized model of a chat: a checkpoint as it is, or a float one that is quantized as it is read."""

import sys
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch

from fewbits._checkpoints.conventions.parsing import quantization_settings
from fewbits._checkpoints.folder.configs import without_code
from fewbits._checkpoints.folder.sources import locate
from fewbits._cli.arguments import Setup, failing_as
from fewbits._cli.pretrained import import_transformers, load_config_and_tokenizer, load_weights
from fewbits.nn._convert.survey import row_lengths, survey
from fewbits.nn._recipes import fit_groups


def read_small_files(name: str) -> tuple[Any, Any, bool]:
    """The config, the tokenizer, and whether the model is quantized."""
    import_transformers().logging.disable_progress_bar()  # the hub's client draws several for each look at its cache
    config, tokenizer = load_config_and_tokenizer(name, for_chat=True)
    for copy in ("_vocab", "_merges"):  # transformers built the Rust tokenizer from these, and they are larger than it
        vars(tokenizer).pop(copy, None)
    with failing_as(f"cannot load {name}: ", ValueError):
        return config, tokenizer, quantization_settings(locate(name, weights=False)) is not None


def download(name: str) -> None:
    """The weights, if they are not here, with the hub's own bars."""
    with suppress(ValueError):
        locate(name, weights=False).shards()
        return
    bars = import_transformers().logging
    if sys.stderr.isatty():
        bars.enable_progress_bar()
    with failing_as(f"cannot load the weights of {name}: ", ValueError):
        locate(name)
    bars.disable_progress_bar()


def load_converted(name: str, config: Any, setup: Setup) -> Any:
    recipe = setup.recipe
    if setup.fit:
        build = import_transformers().AutoModelForCausalLM.from_config
        with failing_as(f"cannot load {name}: ", Exception), torch.device("meta"), without_code(config):
            recipe, _ = fit_groups(recipe, *row_lengths(survey(build(deepcopy(config)), recipe)))
    return load_weights(name, config, setup, recipe).eval()
