"""All that a model's folder holds besides its config and its weights: tokenizer, code, licence, subfolders."""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from fewbits._checkpoints.folder.hub import USUAL, Hub
from fewbits._checkpoints.folder.shards import CONFIG, read_header, read_json
from fewbits._checkpoints.folder.sources import QUANTIZATION_FILES, Source
from fewbits._checkpoints.output.permissions import restrict, set_mode
from fewbits._checkpoints.output.writing import write_json

# Glob patterns for paths within the folder. A reader would take these for the quantized model, or for part of it.
_COPIES = (
    *("model.safetensors*", "model.*.safetensors*", "model-[0-9]*.safetensors*", "shard-*.safetensors"),
    *("pytorch_model[.-]*", "pytorch_model_fsdp*", "consolidated[.-]*", "consolidated/*", "params.json", "original/*"),
    *("*.onnx", "*.onnx_data", "*.onnx.data", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.nemo", "*.ckpt"),
    *("onnx/*", "openvino/*", "openvino_model*", "coreml/*", "metal/*", "model.pt", "model.pth", "model.bin"),
)
_TRAINING = (
    *(
        "checkpoint-*/*",
        "*/checkpoint-*/*",
        "global_step*/*",
        "runs/*",
        "optimizer.*",
        "scheduler.pt",
        "scaler.pt",
        "rng_state*",
    ),
    *("trainer_state.json", "training_args.bin"),
)
_REWRITTEN = (
    CONFIG,
    "config.[0-9]*.json",
    *QUANTIZATION_FILES.values(),
    "quantization_config.json",
    "adapter_config.json",
    "adapter_model.*",
)
_NO_PATHS = {"quantization_config", "model_type", "dtype", "torch_dtype", "_name_or_path"}
_HIDDEN = (".*", "*/.*", "__pycache__/*", "*/__pycache__/*")
_TOKENIZER, _SPECIAL, _TEMPLATE = "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"
# Files that are read together, by the one that every save writes. Old ones would override parts of a newer save.
_UNITS = {
    _TOKENIZER: (
        *(_SPECIAL, _TEMPLATE, "additional_chat_templates/*", "added_tokens.json", "tokenizer.*", "tekken.json"),
        *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model"),
    ),
    "processor_config.json": ("preprocessor_config.json", "video_preprocessor_config.json", "chat_template.json"),
}


class Companions(NamedTuple):
    files: dict[str, Path]  # by their paths within the folder
    left: dict[str, str]  # why each of the others is not copied

    def lacking_in(self, folder: Path) -> "Companions":
        own = tuple(each for mark, unit in _UNITS.items() if (folder / mark).exists() for each in unit)
        names = [name for name in self.files if not (os.path.lexists(folder / name) or _is(name, own))]
        return self._replace(files={name: self.files[name] for name in names})

    def copy_to(self, new: Path) -> None:
        """As regular files that are open to no more people than the originals. What is there already stays."""
        for name, path in self.files.items():
            target = new / name
            if target.exists():
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
            mode = target.stat().st_mode & 0o666
            set_mode(target, mode | (path.stat().st_mode & 0o111 & mode >> 2))
            restrict(target, [path])
            for ours, theirs in zip(target.parents[: name.count("/")], path.parents, strict=False):
                restrict(ours, [theirs])


def fold_tokenizer(new: Path, destination: Path) -> None:
    """Moves into the tokenizer's config the files that a later save of a tokenizer would leave, and lose to."""
    path, folded = new / _TOKENIZER, [new / _SPECIAL] if (new / _SPECIAL).exists() else []
    with suppress(ValueError):  # what cannot be read stays as it is
        settings = read_json(path) if path.exists() else {}
        if folded and "added_tokens_decoder" not in settings:  # or else transformers does not read it
            for key, value in read_json(new / _SPECIAL).items():
                if key == "extra_special_tokens" and isinstance(value, list):
                    value = [*(settings.get(key) or ()), *value]
                settings[key] = list(map(_token, value)) if isinstance(value, list) else _token(value)
        files = [*new.glob(_TEMPLATE), *new.glob("additional_chat_templates/*.jinja")]
        # A processor reads templates only from their files.
        if (
            files
            and path.exists()
            and not [*new.glob("*processor_config.json"), *destination.glob("*processor_config.json")]
        ):
            texts = {"default" if each.parent == new else each.stem: each.read_text("utf-8") for each in files}
            named = [{"name": name, "template": text} for name, text in texts.items()]
            settings["chat_template"] = texts["default"] if set(texts) == {"default"} else named
            folded += files
        if folded:
            write_json(path, settings)
            restrict(path, folded)
        for each in folded:
            each.unlink()


def _token(value: object) -> object:
    is_token = isinstance(value, dict) and "content" in value
    return value | {"__type": "AddedToken", "special": True} if is_token else value  # type: ignore[operator]


def fetch_companions(hub_id: str, folder: Path, hub: Hub = USUAL) -> None:
    hub.complete(hub_id, folder, ["*"], [*_COPIES, *_TRAINING, *_HIDDEN, "adapter_model.*"])


def find_companions(folder: Path, weights: Collection[Path], names: Collection[str], destination: Path) -> Companions:
    """`weights` are the files that the model is read from, and `names` those of its tensors."""
    found = Companions({}, {})
    for path in _walk(folder, (folder.resolve(),), destination):
        name = path.relative_to(folder).as_posix()
        if path in weights or _is(name, (*_REWRITTEN, *_HIDDEN)):
            continue
        if _is(name, _TRAINING) or (path.is_dir() and _is(f"{name}/", _TRAINING)):
            found.left[name] = "it is the state of a training run"
        elif _is(f"{name}/" if path.is_dir() else name, _COPIES) or _repeats(path, name, names):
            found.left[name] = "it is another copy of the weights"
        elif _is_variant(path, folder):
            found.left[name] = "it is a model of its own"
        elif path.is_file():
            found.files[name] = path
        else:
            found.left[name] = "it is no regular file, or a link to a folder round the model"
    return found


def _walk(folder: Path, within: tuple[Path, ...], destination: Path) -> Iterator[Path]:
    """Links are followed, as readers follow them. A folder that is not entered is given itself."""
    for path in sorted(folder.iterdir()):
        real = Path(os.path.realpath(path))
        if path.name.startswith(".") or (destination.is_relative_to(real) and not path.is_symlink()):
            continue
        is_loop = any(each.is_relative_to(real) for each in within)
        is_left = _is(f"{path.name}/", (*_COPIES, *_TRAINING) if len(within) == 1 else ("checkpoint-*/",))
        if path.is_dir() and not (
            is_loop or is_left or destination.is_relative_to(real) or _is_variant(path, within[0])
        ):
            yield from _walk(path, (*within, real), destination)
        else:
            yield path


def _is_variant(path: Path, folder: Path) -> bool:
    """Whether a subfolder holds a model of the folder's own kind, such as an earlier output, that no config names."""
    try:
        if not path.is_dir() or Source.of(path).model_types.isdisjoint(Source.of(folder).model_types):
            return False
        texts = [each.read_text("utf-8") for each in folder.glob("modules.json")]
        for each in folder.glob("*config.json"):
            settings = read_json(each)
            texts += [json.dumps(settings[key]) for key in settings.keys() - _NO_PATHS]
    except ValueError:
        return False
    return not re.search(rf'["/]{re.escape(path.name)}["/]', "".join(texts))


def _is(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _repeats(path: Path, name: str, names: Collection[str]) -> bool:
    """Whether a file beside the weights has tensors of the same names. Servers read every such file."""
    if "/" in name or not name.endswith(".safetensors") or not path.is_file():
        return False
    try:
        return any(key in names for key, _ in read_header(path))
    except ValueError:
        return False
