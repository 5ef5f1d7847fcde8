"""What `fewbits serve` hands to vLLM. tests/serving/ runs the server itself."""

# ruff: noqa: F811

import os
import sys
from importlib.metadata import PackageNotFoundError

import pytest

from fewbits._cli import serving
from fewbits.integrations import _vllm
from tests.cli.test_cli import fewbits  # noqa: F401


@pytest.fixture
def serve(fewbits, monkeypatch):
    """The arguments after `vllm serve`, and the environment."""
    started = []
    monkeypatch.setattr(serving, "version", lambda _: "0.36.2")
    monkeypatch.setattr(os, "execve", lambda _, command, environment: started.append((command, environment)))
    for name in ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "VLLM_PLUGINS"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        assert not fewbits("serve", *arguments)[0]
        command, environment = started.pop()
        return command[command.index("serve") + 1 :], environment

    return run


def test_it_keeps_to_loopback_and_reports_nothing(serve, monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    arguments, environment = serve("model")
    assert arguments == ["model", "--host", "127.0.0.1"]
    wanted = {"FEWBITS_VLLM": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
    assert (wanted | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}).items() <= environment.items()


def test_other_flags_follow_ours_in_their_order(serve):
    arguments, _ = serve("model", "-tp", "2", "--recipe", "FP8", "--host=localhost", "--enforce-eager")
    ours = ["model", "--host", "127.0.0.1", "--quantization", "fewbits_fp8"]
    assert arguments == [*ours, "-tp", "2", "--host=localhost", "--enforce-eager"]


def test_the_ranks_of_several_machines_choose_their_own_interfaces(serve):
    assert "GLOO_SOCKET_IFNAME" not in serve("model", "--nnodes", "2")[1]


def test_a_list_of_plugins_gains_ours(serve, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    assert serve("model")[1]["VLLM_PLUGINS"] == "other,fewbits"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["model", "--recipe", "fp7"], "recipe is 'fp7'"),
        (["model", "--recipe", "fp8", "--quantization=awq"], "cannot go with --quantization"),
        (["--port", "1", "model"], "MODEL must come before"),
    ],
)
def test_bad_arguments_are_named(fewbits, serve, arguments, expected):
    assert expected in fewbits("serve", *arguments)[0]


def test_it_says_what_to_install(fewbits, serve, monkeypatch):
    def absent(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(serving, "version", absent)
    assert "[vllm]" in fewbits("serve", "model")[0]
    monkeypatch.setattr(serving, "version", lambda _: "0.37.0")
    assert "vLLM 0.37.0 is installed" in fewbits("serve", "model")[0]


def test_the_plugin_does_nothing_unless_it_is_asked_for_and_then_checks_the_release(monkeypatch):
    monkeypatch.setattr(_vllm, "version", lambda _: "0.35.1")
    monkeypatch.delenv("FEWBITS_VLLM", raising=False)
    _vllm.register()
    assert "fewbits.integrations._vllm.hooks" not in sys.modules
    monkeypatch.setenv("FEWBITS_VLLM", "1")
    with pytest.raises(RuntimeError, match=r"0.35.1 is installed.*only with 0.36"):
        _vllm.register()
