"""The command line."""

from fewbits._cli.commands import main

__all__ = ["main"]
