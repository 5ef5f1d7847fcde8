"""Checks results, then times fewbits and whichever peers are installed in one run."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))  # the checks import each other by their own names
