"""What a CUDA graph is to a GPU: a graph's launches on the CPU, recorded once and then run with no Python between them.

Operators of PyTorch's that are left, such as the lookup of a token, run between chains of launches.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fewbits._graph.runner import Runner
from fewbits._ops.core.backends import backend_for
from fewbits._options import Settings, state


class Replay:
    """A result lies in memory that the next run writes again."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._recording: Any = None

    @staticmethod
    def serves(runner: Runner) -> bool:
        cpu, devices = torch.device("cpu"), {each.device for each in runner.inputs.values()}
        return devices == {cpu} and backend_for(cpu, Settings.parse(state.text).backend) == "cpu"

    def bound(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """What runs the graph on these tensors. It holds the scratch memory, which goes when it does."""
        from fewbits._graph.replay.player import Player  # these import LLVM
        from fewbits._graph.replay.recording import Recording
        from fewbits._kernels.cpu.jit import threads

        players: dict[int, Player] = {}

        def run() -> Any:
            if (workers := threads.available()) not in players:
                if self._recording is None or not self._recording.suits(inputs):
                    result = (recording := Recording(inputs)).run(partial(self._runner, inputs))
                    self._recording = recording
                    return result
                players[workers] = Player(self._recording, inputs, workers)
            return players[workers]()

        return run
