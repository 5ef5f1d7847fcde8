"""PTX text as lists of instructions, with their labels and source lines."""

import os
import re
from collections import ChainMap
from typing import NamedTuple

_NAME = r"[A-Za-z_$%][\w$]*"
_LOC = (
    r"\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)\s+\d+"
    rf"(?:\s*,\s*function_name\s+{_NAME}(?:\s*\+\s*\d+)?\s*,\s*inlined_at\s+\d+\s+\d+\s+\d+)?"
)
_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_NOISE = re.compile(r'"(?:[^"\\\n]|\\.)*"|//.*|/\*[\s\S]*?\*/')
_FILE = re.compile(r'^[ \t]*\.file\s+(\d+)\s+"(.*?)"(?:\s+"(.*?)")?', re.MULTILINE)
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(\\))")
_HEADER = re.compile(r'\.(entry|func)\b((?:\.pragma\s*""\s*;|[^{;])*)([{;]|\Z)')
_FUNCTION_NAME = re.compile(rf"\s*(?:\([^)]*\)\s*)?({_NAME})")
_STATEMENT = re.compile(
    rf"""\s*(?:
        (?P<label>{_NAME})\s*:(?!:)(?:\s*\.branchtargets\b(?P<table>[^;]*);)?
      | (?:@\s*(?P<guard>(?:!\s*)?{_NAME})\s+)?(?P<opcode>[a-z]\w*(?:\s*\.[\w:]+)*)(?P<operands>[^;]*);
      | {_LOC}
      | (?P<brace>[{{}}])
      | (?P<declaration>\.(?:reg|local|shared|param|global|const|pragma|callprototype|calltargets)\b[^;]*;|;)
      | (?P<other>\S.*|\Z)
    )""",
    re.VERBOSE,
)

Scope = ChainMap[str, "int | Table"]


class Table(NamedTuple):
    """The labels that an indexed branch chooses among."""

    labels: list[str]
    scope: Scope


class Instruction(NamedTuple):
    opcode: str  # with its modifiers; empty for text that is not understood, which is then in `operands`
    operands: str
    guard: str | None  # "%p1" or "!%p1"
    scope: Scope  # inline assembly repeats its labels, each time within braces
    source: tuple[str, str] | None  # the numbers of a file and a line
    offset: int

    def arguments(self) -> list[str]:
        return [operand.strip() for operand in self.operands.split(",")]


class Module:
    """The functions that PTX text defines. Each ends with an unguarded `ret`."""

    def __init__(self, ptx: str) -> None:
        self._files = source_files(ptx)
        # Triton 3.9 numbers the lines of inline assembly as if they were further lines of the Python source.
        ptx = _ASSEMBLY.sub(lambda assembly: re.sub(_LOC, " ", assembly[0]), ptx)
        self._text = _NOISE.sub(_blank, ptx)
        self.functions: dict[str, list[Instruction]] = {}
        self.kernels: list[str] = []
        position = 0
        while header := _HEADER.search(self._text, position):
            kind, signature, opening = header.groups()
            position = header.end()
            if opening == "{":
                named = _FUNCTION_NAME.match(signature)
                name = named[1] if named and named[1] not in self.functions else f"at {position}"
                self.functions[name], position = _body(self._text, position)
                if kind == "entry":
                    self.kernels.append(name)

    def place(self, instruction: Instruction) -> tuple[str, int]:
        """The source file and line of an instruction, or its line in the PTX if there is no line information."""
        if instruction.source and instruction.source[0] in self._files:
            return self._files[instruction.source[0]], int(instruction.source[1])
        return "<ptx>", self._text.count("\n", 0, instruction.offset) + 1


def source_files(ptx: str) -> dict[str, str]:
    """The paths in the line information, by number. Triton gives the kernel's own file the number 1."""
    return {number: _unescaped("/".join(filter(None, path))) for number, *path in _FILE.findall(ptx)}


def _unescaped(path: str) -> str:
    return os.fsdecode(_ESCAPE.sub(lambda escape: escape[2] or bytes([int(escape[1], 8)]), os.fsencode(path)))


def _blank(noise: re.Match[str]) -> str:
    return '""' if noise[0][0] == '"' else " " + "\n" * noise[0].count("\n")


def _body(text: str, start: int) -> tuple[list[Instruction], int]:
    code: list[Instruction] = []
    scopes: list[Scope] = [ChainMap()]
    source = None
    for statement in _STATEMENT.finditer(text, start):
        label, table, guard, opcode, operands, file, line, brace, _, other = statement.groups()
        scope, end = scopes[-1], statement.end()
        if opcode:
            guard = guard and "".join(guard.split())
            code.append(Instruction("".join(opcode.split()), operands, guard, scope, source, end))
        elif file:
            if line != "0":  # code that several lines share
                source = file, line
        elif label:
            if label in scope.maps[0]:
                code.append(Instruction("", f"a second {label}:", None, scope, source, end))
            scope[label] = len(code) if table is None else Table([name.strip() for name in table.split(",")], scope)
        elif brace == "{":
            scopes.append(scope.new_child())
        elif brace:
            scopes.pop()
            if not scopes:
                break
        elif other is not None:
            code.append(Instruction("", other or "the end of the text", None, scope, source, end))
    code.append(Instruction("ret", "", None, scope, source, end))
    return code, end
