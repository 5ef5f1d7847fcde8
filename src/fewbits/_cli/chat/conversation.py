"""A chat's history, and the prompt that the model's template makes of it."""

import re
import uuid
from typing import Any, NamedTuple

from fewbits._cli.arguments import CHARACTERS_PER_TOKEN, Failure, failing_as

GREETING = "Hi"
Turn = tuple[str, str]  # a message and its reply


class Prompt(NamedTuple):
    message: str
    tokens: list[int]
    room: int  # the most tokens that the reply may have
    forgotten: int  # the oldest turns, which it leaves out


class Conversation:
    """A model without a chat template was not trained on turns, so it continues each message on its own."""

    def __init__(self, tokenizer: Any, system: str | None, context: int | None) -> None:
        self._tokenizer, self.context = tokenizer, context
        self.has_template = bool(tokenizer.chat_template)
        self.turns: list[Turn] = []
        self._system = [] if system is None else [("system", system)]
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        if system is not None:
            if not self.has_template:
                raise Failure("--system needs a model with a chat template, and this one has none")
            _check_text("--system", system)
        self.prompt(GREETING, 1)  # which shows a template's faults before the weights are read

    def prompt(self, message: str, longest_reply: int) -> Prompt:
        """With as many of the latest turns as leave the reply its length, or a quarter of the context."""
        _check_text("the message", message)
        if self.context is None:
            return Prompt(message, self._encode(self.turns, message), longest_reply, 0)
        too_long = "the message" + (", with --system," if self._system else "") + " is too long"
        too_long += f"; it must leave room for a reply in the model's context of {self.context} tokens"
        if len(message) > self.context * CHARACTERS_PER_TOKEN:
            raise Failure(too_long)
        for forgotten in range(len(self.turns) + 1):
            tokens = self._encode(self.turns[forgotten:], message)
            if (room := self.context - len(tokens)) >= min(longest_reply, self.context // 4):
                break
        if room < 1:
            raise Failure(too_long)
        return Prompt(message, tokens, min(room, longest_reply), forgotten)

    def record(self, prompt: Prompt, reply: str) -> None:
        if self.has_template and reply:
            self.turns = [*self.turns[prompt.forgotten :], (prompt.message, reply)]

    def _encode(self, turns: list[Turn], message: str) -> list[int]:
        """Only the template writes special tokens. One that a message spells out stays text, and cannot end a turn."""
        encode = self._tokenizer.encode
        if not self.has_template:
            return encode(message, split_special_tokens=True)
        earlier = [pair for turn in turns for pair in zip(("user", "assistant"), turn, strict=True)]
        mark = uuid.uuid4().hex
        messages = [
            {"role": role, "content": self._special.sub(lambda found: mark + found[0] + mark, content)}
            for role, content in (*self._system, *earlier, ("user", message))
        ]
        with failing_as("the model's chat template fails: ", Exception):  # a template may raise anything
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        tokens = []
        for place, piece in enumerate(text.split(mark)):
            tokens += encode(piece, add_special_tokens=False, split_special_tokens=place % 2 == 1)
        if not tokens:
            raise Failure("the model's chat template gives an empty prompt")
        return tokens


def _check_text(name: str, text: str) -> None:
    """Python reads a byte that is not UTF-8 as a lone surrogate."""
    if re.search("[\0\ud800-\udfff]", text):
        raise Failure(f"{name} is not UTF-8 text")
