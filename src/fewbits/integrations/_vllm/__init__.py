"""The plugin that vLLM loads in each of its processes. Only the modules below this one import vLLM."""

import os
from importlib.metadata import version

SWITCH = "FEWBITS_VLLM"
RELEASE = "0.36"  # the hooks are into its private names, which change with each


def check_release(found: str) -> None:
    if found.split(".")[:2] != RELEASE.split("."):
        raise RuntimeError(
            f"vLLM {found} is installed, and fewbits has been tested only with {RELEASE}. "
            f"Run pip install 'vllm=={RELEASE}.*', or run vLLM without fewbits"
        )


def quantization_name(recipe: str) -> str:
    """What vLLM's `quantization` calls a recipe."""
    return f"fewbits_{recipe}"


def register() -> None:
    if os.environ.get(SWITCH) == "1":
        check_release(version("vllm"))
        from fewbits.integrations._vllm import hooks

        hooks.install()
