"""`fewbits serve`, which becomes vLLM's own server."""

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version

from fewbits._checks import check_choice
from fewbits._cli.arguments import Failure, failing_as
from fewbits.integrations._vllm import SWITCH, check_release, quantization_name
from fewbits.nn._recipes import NAMED

LOOPBACK = "127.0.0.1"
_PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
# Its processes would otherwise talk to each other on every interface, whatever --host says.
_ON_ONE_MACHINE = {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_OF_CLUSTERS = ("--nnodes", "-n", "--master-addr", "--data-parallel-address", "-dpa", "--headless")


def serve(model: str, recipe: str | None, flags: Sequence[str]) -> None:
    arguments = ["-m", "vllm.entrypoints.cli.main", "serve", *server_arguments(model, recipe, flags)]
    try:
        with failing_as("", RuntimeError):
            check_release(version("vllm"))
    except PackageNotFoundError:
        raise Failure("serve needs vLLM: pip install 'fewbits[vllm]'") from None
    # -P keeps the working folder off the path, as it is for vLLM's own command.
    os.execve(sys.executable, [sys.executable, "-P", *arguments], server_environment(flags, os.environ))


def _names(flags: Sequence[str]) -> set[str]:
    return {each.partition("=")[0].replace("_", "-") for each in flags}


def server_arguments(model: str, recipe: str | None, flags: Sequence[str]) -> list[str]:
    """vLLM takes the last of two hosts, so the user's follows ours."""
    if model.startswith("-"):
        raise Failure(f"MODEL must come before vLLM's options, such as {model}")
    if recipe is None:
        return [model, "--host", LOOPBACK, *flags]
    with failing_as("", ValueError):
        check_choice("recipe", recipe.lower(), NAMED)
    if _names(flags) & {"--quantization", "-q"}:
        raise Failure("--recipe cannot go with --quantization, which it sets")
    return [model, "--host", LOOPBACK, "--quantization", quantization_name(recipe.lower()), *flags]


def server_environment(flags: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    is_cluster = _names(flags) & set(_OF_CLUSTERS) or any(each.rpartition("=")[2] == "ray" for each in flags)
    found = ({} if is_cluster else _ON_ONE_MACHINE) | dict(given) | _PRIVATE | {SWITCH: "1"}
    if "VLLM_PLUGINS" in found:  # which names the only ones to load
        found["VLLM_PLUGINS"] = ",".join(filter(None, (found["VLLM_PLUGINS"], "fewbits")))
    return found
