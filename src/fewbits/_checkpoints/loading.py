"""A transformers model on quantized layers, from a folder.

transformers loads all that is not quantized, so its renaming, tying and choice of dtypes hold. The quantized layers
then take the place of its stand-ins.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fewbits._checkpoints.contents import Contents, contents_of, convention_of
from fewbits._checkpoints.conventions.notes import is_tied
from fewbits._checkpoints.folder.adapters import add_adapter, check_adapter
from fewbits._checkpoints.folder.configs import generation_config, nested, without_code
from fewbits._checkpoints.folder.shards import one_line
from fewbits._checkpoints.folder.sources import Source
from fewbits._checkpoints.model import cache_scales
from fewbits._checkpoints.model.layers import Parameter, failure
from fewbits._checkpoints.model.origins import Origin
from fewbits._checkpoints.placing import Places, Request
from fewbits._checkpoints.ties import tie_again
from fewbits.nn._convert.arrange import arrange
from fewbits.nn._embedding import adopt_matrix
from fewbits.nn._experts.float_experts import read_experts
from fewbits.nn._experts.layer import become, experts_like
from fewbits.nn._experts.scattered import scatter
from fewbits.nn._layer import Input
from fewbits.nn._transformed import Transform, adopt_transformed

_MUCH = 0.25  # of the quantized weights. If more are expanded, the model is not the size that its user expects


def load_source(source: Source, request: Request, dtype: torch.dtype | None, activations: bool, **options: Any) -> Any:
    """`source` may still lack its weights. `options` are transformers'."""
    convention_of(source, activations)  # so that what cannot be read is not downloaded
    source.fetch_weights()
    contents = contents_of(source, source.shards(), activations)
    generation, dtype = generation_config(source), dtype or contents.dtype
    if source.adapter is not None:
        check_adapter(source.adapter)
    places = request.places(contents, dtype)
    model = from_state(contents.empty, contents.state(dtype), dtype, source, generation, **options)
    return finish(model, source, contents, places)


def finish(model: Any, source: Source, contents: Contents, places: Places) -> Any:
    """Gives a model that has loaded `contents.state` its quantized layers, its devices and its adapter."""
    from transformers.utils.logging import tqdm

    for doubt in doubts(source, contents):
        warnings.warn(doubt, stacklevel=4)
    layers, shards = contents.found.layers, contents.shards
    tied = _tied_layers(model, layers)
    sizes = {
        name: sum(shards[key].nbytes for each in parameters.values() for s in each.stored for key in s.keys.values())
        for name, parameters in layers.items()
    }
    with tqdm(total=sum(sizes.values()), desc="Loading quantized weights", unit="B", unit_scale=True) as bar:
        for name, parameters in layers.items():
            divisors = shards.read(contents.divisors[name]) if name in contents.divisors else None
            try:
                _install([model.get_submodule(name), *tied[name]], [*parameters.values()], divisors, places.of(name))
            except ValueError as error:
                raise failure(name, error) from None
            bar.update(sizes[name])
    if is_tied(source.settings):
        tie_again(model)
    if contents.cache_scales:
        setattr(model.config.get_text_config(decoder=True), cache_scales.KEY, contents.cache_scales)
    arrange(model)
    places.apply(model)
    Origin.of(source, shards, contents.spare).attach(model)
    if source.adapter is not None:
        add_adapter(model, source.adapter)
    return model


def doubts(source: Source, contents: Contents) -> Iterator[str]:
    if contents.cache_scales == {}:
        yield (
            f"{source.folder} asks for quantized keys and values, without one FP8 scale for each in a layer; the cache "
            "stays unquantized unless you pass an FP8Cache, which computes its own scales"
        )
    count = contents.empty.get_parameter_or_buffer
    expanded = sum(count(name).numel() for name in contents.found.expanded)
    held = sum(count(name).numel() for each in contents.found.layers.values() for name in each)
    if expanded > _MUCH * (expanded + held):
        yield (
            f"{expanded / (expanded + held):.0%} of the quantized weights are expanded to floats, since layers such as "
            f"{next(iter(contents.found.expanded)).rpartition('.')[0]} are no plain linear ones"
        )


def check_folder(folder: Path, empty: Any = None) -> None:
    """Raises whatever loading the folder would, holding one matrix at a time. `empty` stands for its config's model."""
    source, cpu = Source.of(folder), torch.device("cpu")
    contents = contents_of(source, source.shards(), True, empty)
    state = contents.state(contents.dtype, "meta")
    for name, parameters in contents.found.layers.items():
        try:
            for parameter in parameters.values():
                parameter.input(cpu)
                for stored in parameter.stored:
                    stored.weight()
        except ValueError as error:
            raise failure(name, error) from None
    with torch.random.fork_rng(devices=()):  # a save in the middle of training must not change its course
        from_state(contents.empty, state, contents.dtype, source, generation_config(source), device="meta")


def _tied_layers(model: Any, layers: dict[str, dict[str, Parameter]]) -> dict[str, list[torch.nn.Module]]:
    """For each layer, those that transformers has given its stand-in, since a checkpoint holds a tied weight once.

    They are all plain linear layers or embeddings, or `find_layers` would have expanded the weight.
    """
    owners = {id(model.get_parameter(target)): name for name, parameters in layers.items() for target in parameters}
    tied: dict[str, list[torch.nn.Module]] = {name: [] for name in layers}
    for name, module in model.named_modules():
        if name not in layers and (key := id(module._parameters.get("weight"))) in owners:
            tied[owners[key]].append(module)
    return tied


def from_state(
    empty: Any,
    state: dict[str, torch.Tensor],
    dtype: torch.dtype,
    source: Source,
    generation: Any = None,
    device: str = "cpu",
    **options: Any,
) -> Any:
    """A model like `empty`, as transformers loads it from these tensors. None may be missing."""
    folder = source.folder
    try:
        with _quiet(), without_code(empty.config):
            model, report = type(empty).from_pretrained(
                None,
                config=empty.config,
                state_dict=state,
                dtype=dtype,
                device_map=device,
                generation_config=generation,
                use_kernels=False,
                ignore_mismatched_sizes=True,  # to name the tensor below
                output_loading_info=True,
                **options,
            )
    except RuntimeError as error:
        raise ValueError(f"the tensors in {folder} do not fit its config: {one_line(error)}") from error
    # transformers fills these with random numbers.
    if absent := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ValueError(f"the tensor {absent[0]!r} is missing from {folder}, or has another shape than its config's")
    return as_read_from(source, model, empty, generation)


def as_read_from(source: Source, model: Any, empty: Any, generation: Any) -> Any:
    """Makes a model that was loaded from a state like one that was loaded from the folder."""
    if generation is not None and model.can_generate():  # transformers saves doubtful settings only if they are as read
        model.generation_config._original_object_hash = hash(model.generation_config)
    model.name_or_path = model.config.name_or_path = source.hub_id or str(source.folder)
    for ours, theirs in zip(nested(model.config), nested(empty.config), strict=False):
        if "auto_map" in vars(theirs):
            ours.auto_map = theirs.auto_map
    for name in ("hf_device_map", "_weight_conversions"):  # which describe the stand-ins, not the checkpoint
        vars(model).pop(name, None)
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """Its report and its progress bar would describe the stand-ins."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _install(modules: list[Any], parameters: list[Parameter], divisors: Any, device: torch.device) -> None:
    """The modules share their weights."""
    inputs = [each.input(device) for each in parameters]
    if len(parameters) > 1:
        _install_experts(modules[0], parameters[0], parameters[1], inputs, device)
        return
    weights: list[Any] = parameters[0].weights(device)
    if (order := parameters[0].first.order()) is not None or divisors is not None:
        if any(isinstance(module, torch.nn.Embedding) for module in modules):
            raise ValueError("its groups are scattered over the row, which is not read for an embedding")
        for module in modules:
            adopt_transformed(module, weights[0], inputs[0], Transform(order, divisors))
    else:
        for module in modules:
            adopt_matrix(module, weights[0] if module is modules[0] else modules[0].weight, inputs[0])


def _install_experts(module: Any, first: Parameter, down: Parameter, inputs: list[Input], device: torch.device) -> None:
    for name, bias in module.named_parameters():
        if name.endswith("_bias"):
            bias.data = bias.data.to(device)
    orders = [first.orders(), down.orders()]
    weights = [*first.weights(device, orders[1]), *down.weights(device)]
    layer = experts_like(read_experts(module), weights, inputs[0], inputs[1])
    if any(each is not None for each in orders):
        sizes = (layer.hidden_size, layer.intermediate_size)
        usual = [torch.arange(size, device=device).repeat(layer.num_experts, 1) for size in sizes]
        scatter(layer, *(own if each is None else each.to(device) for each, own in zip(orders, usual, strict=True)))
    become(module, layer)
