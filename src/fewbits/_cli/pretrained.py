"""Loading a language model with transformers, which is imported only when it is needed."""

import os
import sys
from typing import Any

import fewbits
from fewbits._checkpoints.folder.adapters import check_adapter, merge_adapter
from fewbits._checkpoints.folder.configs import empty_model, forget_kernels, generation_config, without_code
from fewbits._checkpoints.folder.shards import read_plain
from fewbits._checkpoints.folder.sources import ADAPTER_CONFIG, locate
from fewbits._checkpoints.loading import from_state
from fewbits._cli.arguments import Failure, Setup, failing_as
from fewbits._cli.measures import recorded_warnings
from fewbits.nn._recipes import Recipe

_IDENTITY = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")


def load_config_and_tokenizer(name: str, for_chat: bool = False) -> tuple[Any, Any]:
    """The small files, so that what is wrong with them shows before any weights are fetched.

    A chat's model may be quantized already, and must generate.
    """
    transformers = import_transformers()
    if os.path.isdir(name):
        if not any(os.path.isfile(os.path.join(name, file)) for file in ("config.json", ADAPTER_CONFIG)):
            raise Failure(f"the folder {name} has no config.json; it must hold a model saved by transformers")
    elif os.path.exists(name):
        raise Failure(f"{name} is a file; MODEL must be a folder or a hub id")
    elif os.path.isabs(name) or name.startswith((".", "~")) or name.count("/") > 1:
        raise Failure(f"there is no folder {name}")
    # Here and below: transformers and the libraries under it have no common base for their errors.
    with failing_as(f"cannot load {name}: ", Exception):
        source = locate(name, weights=False)
        base = source.hub_id or str(source.folder)
        forget_kernels(config := transformers.AutoConfig.from_pretrained(base, trust_remote_code=False))
        parts = config, config.get_text_config()
        if not for_chat and any(getattr(part, "quantization_config", None) for part in parts):
            raise Failure(f"{name} is already quantized; MODEL must be the original, in 16 or 32 bits")
    # transformers also builds a causal model from half of BART, and its scores mean nothing.
    is_causal = not is_encoder(config) and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder or not (is_causal or (is_encoder(config) and not for_chat)):
        wanted = "a causal language model" + ("" if for_chat else " or a text encoder")
        raise Failure(f"{name} is a {config.model_type} model; MODEL must be {wanted}")
    with failing_as(f"cannot load the tokenizer of {name}: ", Exception):
        owner = base if source.adapter is None or not _has_tokenizer(name) else name
        tokenizer = transformers.AutoTokenizer.from_pretrained(owner, config=config, trust_remote_code=False)
    # Without its files, a tokenizer may come back with nothing but special tokens.
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
        raise Failure(f"cannot load the tokenizer of {name}: its files are missing")
    return config, tokenizer


def is_encoder(config: Any) -> bool:
    return type(config) in import_transformers().MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", False
    )


def load_model(name: str, config: Any, setup: Setup) -> Any:
    return _greedy(load_weights(name, config, setup))


def load_weights(name: str, config: Any, setup: Setup, recipe: Recipe | None = None) -> Any:
    """With a recipe each weight is quantized as it arrives, so the float model need not fit the device."""
    transformers = import_transformers()
    with failing_as(f"cannot load the weights of {name}: ", Exception), without_code(config):
        source = locate(name, weights=False)
        if source.adapter is not None:
            model = _with_adapter(name, setup)
            return (model if recipe is None else fewbits.convert(model, recipe)).to(setup.device)
        options = {}
        if recipe is not None:
            from fewbits.integrations.transformers import FewbitsConfig

            options = {"quantization_config": FewbitsConfig(recipe), "device_map": setup.device}
        kind = transformers.AutoModel if is_encoder(config) else transformers.AutoModelForCausalLM
        model, loading = kind.from_pretrained(
            name,
            config=config,
            dtype=setup.dtype,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # to name the tensor below
            output_loading_info=True,
            **options,
        )
    # transformers fills these with random numbers. An encoder's pooler has no part in what is compared.
    missing = [key for key in loading["missing_keys"] if not key.startswith("pooler.")]
    if absent := sorted([*missing, *(key for key, *_ in loading["mismatched_keys"])]):
        raise Failure(f"the weights of {name} do not fit its config: {absent[0]} is missing or has another shape")
    return model.to(setup.device)


def _with_adapter(name: str, setup: Setup) -> Any:
    """Merged, as `fewbits quantize` has it. transformers would report on the adapter's tensors alone."""
    source = locate(name)
    assert source.adapter is not None
    shards = source.shards()
    empty = empty_model(source, shards)
    state = {key: read_plain(shards, key) for key in shards}
    model = from_state(empty, state, setup.dtype, source, generation_config(source))
    check_adapter(source.adapter)
    merge_adapter(model, source.adapter)
    return model


def _has_tokenizer(name: str) -> bool:
    return bool(import_transformers().models.auto.tokenization_auto.get_tokenizer_config(name))


def load_quantized(name: str, config: Any, setup: Setup) -> Any:
    """Unless `config` is an encoder's, the model must generate."""
    with failing_as(f"cannot load {name}: ", ValueError, TypeError):
        model = fewbits.load(name, device=setup.device, dtype=setup.dtype)
    if not (model.can_generate() or is_encoder(config)):
        raise Failure(f"{name} is a {type(model).__name__}; it must be a causal language model")
    return model.eval()


def load_copy(name: str, original: str, config: Any, setup: Setup) -> tuple[Any, list[str]]:
    """A quantized copy of the original, whose config this is, and the warnings of `load`."""
    with recorded_warnings() as said:
        model = load_quantized(name, config, setup)
    for field in _IDENTITY:
        ours, theirs = (getattr(each.get_text_config(), field, None) for each in (model.config, config))
        if ours != theirs:
            raise Failure(f"{name} is no copy of {original}: its {field} is {ours}, and must be {theirs}")
    return _greedy(model), said


def _greedy(model: Any) -> Any:
    """The checkpoint's own settings may ask for sampling, penalties, an early stop or a compiled cache."""
    model.generation_config = import_transformers().GenerationConfig(do_sample=False)
    return model.eval()


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise Failure("reading a model needs transformers: pip install 'fewbits[models]'") from error
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers
