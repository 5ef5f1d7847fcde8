"""The course of a chat: loading, warming up, and then a reply to each message."""

import sys
from contextlib import redirect_stdout
from typing import Any

import torch

from fewbits._cli.arguments import Failure, Setup
from fewbits._cli.chat import loading
from fewbits._cli.chat.conversation import GREETING, Conversation
from fewbits._cli.chat.replies import Reply, Sampling, describe_sampling
from fewbits._cli.chat.terminal import FENCE, Terminal
from fewbits._cli.language_model import describe_formats
from fewbits._cli.measures import recorded_warnings
from fewbits._cli.pretrained import load_quantized
from fewbits.nn._calibration.batches import context_of
from fewbits.nn._calibration.staging import trim_heap

_WARM_UP = 4  # tokens, which take a prefill and some steps of decoding
_KEYS = f"/clear forgets the history, {FENCE} encloses several lines, Ctrl-C stops a reply, and Ctrl-D or /exit ends."


def chat(name: str, setup: Setup, has_recipe: bool, system: str | None, sampling: Sampling, seed: int | None) -> None:
    """`has_recipe` says whether the user has chosen the setup's recipe."""
    sampling.check()
    terminal = Terminal()
    try:
        with redirect_stdout(sys.stderr):  # whatever a library prints is no reply
            model, tokenizer, conversation = _start(name, setup, has_recipe, system, sampling, terminal)
    except torch.OutOfMemoryError:
        raise Failure("the GPU ran out of memory; free some, take a smaller recipe, or pass --device cpu") from None
    if seed is not None:
        torch.manual_seed(seed)
    while True:
        try:
            message = terminal.read()
            if message is None or message.strip() == "/exit":
                return
            if message.strip() == "/clear":
                conversation.turns.clear()
                terminal.note("The history is cleared.")
            elif message.strip():
                _answer(message, model, tokenizer, conversation, terminal)
        except KeyboardInterrupt:
            if not terminal.is_interactive:
                raise
            terminal.note("")
        except BrokenPipeError:  # on which typer ends quietly
            raise
        except OSError as error:
            raise Failure(f"the chat cannot go on: {error}") from error
        except Failure as failure:
            if not terminal.is_interactive:  # later messages may build on this one
                raise
            terminal.note(f"Error: {failure}")


def _start(
    name: str, setup: Setup, has_recipe: bool, system: str | None, sampling: Sampling, terminal: Terminal
) -> tuple[Any, Any, Conversation]:
    with terminal.waiting(f"reading the tokenizer of {name}"):
        config, tokenizer, is_quantized = loading.read_small_files(name)
    if is_quantized and has_recipe:
        raise Failure(f"{name} is already quantized, so it takes no --recipe, --group-size, --zero-point or --head")
    conversation = Conversation(tokenizer, system, context_of(config))
    loading.download(name)
    with terminal.waiting("loading" if is_quantized else f"loading and quantizing to {setup.recipe_name}"):
        with recorded_warnings() as warnings:
            model = (load_quantized if is_quantized else loading.load_converted)(name, config, setup)
        trim_heap()
        sampling.configure(model.generation_config, tokenizer)
    if terminal.is_interactive or setup.device.type != "cpu":  # where a piped message would only wait for this
        with terminal.waiting("compiling"):
            greeting = conversation.prompt(GREETING, _WARM_UP)
            Reply(tokenizer, lambda text: None).generate(model, greeting.tokens, greeting.room)
    terminal.note(f"{name} on {setup.device}: {describe_formats(model)}; {describe_sampling(model.generation_config)}")
    for warning in warnings:
        terminal.note(f"Warning: {warning}")
    if not conversation.has_template:
        terminal.note("It has no chat template, so it continues each message as plain text, with no history.")
    if terminal.is_interactive:
        terminal.note(_KEYS)
    return model, tokenizer, conversation


def _answer(message: str, model: Any, tokenizer: Any, conversation: Conversation, terminal: Terminal) -> None:
    config = model.generation_config
    prompt, reply, ending = conversation.prompt(message, config.max_new_tokens), Reply(tokenizer, terminal.write), ""
    if count := prompt.forgotten:
        oldest = "turn is" if count == 1 else f"{count} turns are"
        terminal.note(f"The oldest {oldest} forgotten, to fit the context of {conversation.context} tokens.")
    try:
        with terminal.waiting(""):  # a long prompt takes a while, and a new length may compile
            reply.generate(model, prompt.tokens, prompt.room)
        if len(reply.tokens) == prompt.room and reply.tokens[-1] not in (config.eos_token_id or ()):
            ending = "; cut off by " + ("--max-new-tokens" if prompt.room == config.max_new_tokens else "the context")
    except KeyboardInterrupt:
        if not terminal.is_interactive:
            raise
        ending = "; stopped"
    except torch.OutOfMemoryError:
        raise Failure("the GPU ran out of memory; /clear the history, or send a shorter message") from None
    finally:
        terminal.end_line()
    conversation.record(prompt, reply.text)
    terminal.note(f"[{reply.speed()}{ending}]")
