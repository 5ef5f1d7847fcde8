"""All that a model's folder holds besides its config and its weights: tokenizer, code, licence, subfolders."""

import os
import shutil
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from fewbits._checkpoints.folder.shards import CONFIG, read_header
from fewbits._checkpoints.folder.sources import MODELOPT_CONFIG, fetch
from fewbits._checkpoints.output.permissions import restrict, set_mode

# Glob patterns for paths within the folder. A reader would take these for the quantized model, or for part of it.
_COPIES = (
    *("model*.safetensors*", "shard-*.safetensors", "pytorch_model*", "consolidated*", "params.json", "original/*"),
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
_REWRITTEN = (CONFIG, "config.[0-9]*.json", MODELOPT_CONFIG, "adapter_config.json", "adapter_model.*")
_HIDDEN = (".*", "*/.*", "__pycache__/*", "*/__pycache__/*")


class Companions(NamedTuple):
    files: dict[str, Path]  # by their paths within the folder
    left: dict[str, str]  # why each of the others is not copied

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


def fetch_companions(hub_id: str, folder: Path) -> None:
    fetch(hub_id, folder.name, ["*"], [*_COPIES, *_TRAINING, *_HIDDEN, "adapter_model.*"])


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
        if path.is_dir() and not (is_loop or is_left or destination.is_relative_to(real)):
            yield from _walk(path, (*within, real), destination)
        else:
            yield path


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
