"""`fewbits serve`, as a user runs it."""

import json
import os
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

import engines  # noqa: F401  for its environment
import psutil
import pytest
from huggingface_hub import hf_hub_download

pytestmark = pytest.mark.hub
FLAGS = ["--served-model-name", "smol", "--enforce-eager", "--max-model-len", "64", "--max-num-seqs", "1"]
FLAGS += ["--max-num-batched-tokens", "64", "--kv-cache-memory-bytes", "16M", "--gpu-memory-utilization", "0.02"]


def listening(server):
    processes = [process := psutil.Process(server.pid), *process.children(recursive=True)]
    return {each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"}


@pytest.fixture
def server(tmp_path):
    folder = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")).parent
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "fewbits", "serve", folder, "--recipe", "int8_weights", "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if name != "FEWBITS_VLLM"}
    with (log := tmp_path / "log").open("w") as output:
        process = subprocess.Popen([*command, *FLAGS], env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.2)
        yield process, port, log
    finally:
        process.terminate()
        process.wait(120)


def test_a_chat_is_streamed_from_our_layers_on_loopback(server):
    process, port, log = server
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": "smol", "messages": messages, "stream": True, "temperature": 0, "max_tokens": 8}
    connection = HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request("POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"})
    *events, last = [
        line.removeprefix("data: ") for line in connection.getresponse().read().decode().split("\n\n")[:-1]
    ]
    pieces = [json.loads(each)["choices"][0]["delta"].get("content") or "" for each in events]
    assert last == "[DONE]" and len(pieces) > 2
    assert "".join(pieces).startswith("The capital of France is Paris")
    line = next(each for each in log.read_text().splitlines() if "fewbits serves" in each)
    assert "120 linear layers (int8_row weights" in line and "30 attention layers" in line and "keeps" not in line
    addresses = listening(process)
    assert ("127.0.0.1", port) in addresses and {ip for ip, _ in addresses} == {"127.0.0.1"}
