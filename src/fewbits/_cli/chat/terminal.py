"""A chat's input and output. Replies alone go to stdout, so that it can be piped."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from fewbits._cli.arguments import Failure
from fewbits._cli.tables import printable

FENCE = '"""'
# What a terminal would obey: all controls but tab and newline, and those that reorder text. `printable` would also
# spell out the joiners and spaces that emoji and some scripts need.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Terminal:
    def __init__(self) -> None:
        if sys.stdin is None:
            raise Failure("the input is closed; type the messages, or pipe them in")
        self.is_interactive = sys.stdin.isatty()
        self._console, self._is_mid_line = Console(stderr=True), False
        columns = SpinnerColumn("line"), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        self._progress = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
        if isinstance(sys.stdin, io.TextIOWrapper):
            encoding = None if self.is_interactive else "utf-8-sig"
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
        self._edits = self.is_interactive and sys.stdout.isatty()
        if self._edits:
            with suppress(ImportError):  # importing it gives `input` its editing keys and its history
                import readline  # noqa: F401

    def read(self) -> str | None:
        """A line, or all the lines between two fences. None at the end of the input."""
        line = self._line("> ")
        if line is None or line.strip() != FENCE:
            return line
        lines = []
        while (line := self._line(". ")) is not None and line.strip() != FENCE:
            lines.append(line)
        return "\n".join(lines)

    def _line(self, prompt: str) -> str | None:
        if self.is_interactive and not self._edits:
            print(prompt, end="", file=sys.stderr, flush=True)
        try:
            return input(prompt if self._edits else "")
        except EOFError:
            if self.is_interactive:
                self.note("")
            return None

    def write(self, text: str) -> None:
        """The model's text, which also ends `waiting`."""
        self._stop_waiting()
        self._is_mid_line = not text.endswith("\n")
        print(_CONTROLS.sub(lambda found: printable(found[0]), text), end="", flush=True)

    def end_line(self) -> None:
        if self._is_mid_line:
            self.write("\n")

    def note(self, text: str) -> None:
        self._console.print(Text(printable(text), "dim"), soft_wrap=True)

    @contextmanager
    def waiting(self, activity: str) -> Iterator[None]:
        """Shows the activity and its time so far, if stderr is a terminal."""
        task = self._progress.add_task(printable(activity), total=None)
        try:
            if self._console.is_interactive:
                self._progress.start()
            yield
        finally:
            self._stop_waiting()
            self._progress.remove_task(task)

    def _stop_waiting(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()
