"""Tracing a model's own code into a graph of operators, and fusing that. See docs/internals/traced-graphs.md."""

from fewbits._graph.passes import fuse_graph
from fewbits._graph.replay import Replay
from fewbits._graph.runner import Runner
from fewbits._graph.tracer import Tracer, Untraceable

__all__ = ["Replay", "Runner", "Tracer", "Untraceable", "fuse_graph"]
