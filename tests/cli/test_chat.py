"""`fewbits chat`, on a tiny model with a token for each byte."""

# ruff: noqa: F811

import io
import json
import os
import re
import select
import shutil
import sys

import pytest
import torch
import transformers
from written_cases import with_tokenizer

import fewbits as fb
from fewbits._cli.chat import replies
from tests.cli.test_cli import fewbits  # noqa: F401

CONTEXT = 96
TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}{% endfor %}<s>a:"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("models") / "[red] plain", CONTEXT)


@pytest.fixture
def folder(plain, tmp_path):
    path = shutil.copytree(plain, tmp_path / "[red] chat")
    (path / "chat_template.jinja").write_text(TEMPLATE)
    set_generation(path)
    return path


def set_generation(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


class Keyboard(io.StringIO):
    """A line that holds only ^C is interrupted."""

    def isatty(self):
        return True

    def readline(self):
        if (line := super().readline()) == "\3\n":
            raise KeyboardInterrupt
        return line


@pytest.fixture
def chat(fewbits, monkeypatch):
    def run(given, *arguments, typed=False):
        piped = io.BytesIO(given.encode() if isinstance(given, str) else given)
        monkeypatch.setattr(sys, "stdin", Keyboard(given) if typed else io.TextIOWrapper(piped, newline="\n"))
        return fewbits("chat", "--device", "cpu", *arguments)

    return run


@pytest.fixture
def script(monkeypatch, plain):
    """Has `generate` stream these replies, or raise where one holds an exception. It gives the calls that follow."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(plain)

    def play(*answers, warms_up=False):
        calls, left = [], iter(["warm"] * warms_up + [*answers])

        def generate(model, ids, streamer, max_new_tokens, **_):
            answer = next(left)
            calls.extend([] if answer == "warm" else [(tokenizer.decode(ids[0]), max_new_tokens, ids[0].tolist())])
            streamer.put(ids)
            for part in answer if isinstance(answer, tuple) else (answer,):
                if not isinstance(part, str):
                    raise part
                for token in tokenizer.encode(part, add_special_tokens=False):
                    streamer.put(torch.tensor([token]))
            streamer.end()

        monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", generate)
        return calls

    return play


@pytest.fixture
def streamed(monkeypatch):
    """Each reply's prompt and tokens, after those of any warm-up."""
    calls, generate = [], replies.Reply.generate

    def recording(reply, model, prompt, room):
        generate(reply, model, prompt, room)
        calls.append((prompt, reply.tokens, reply.text))

    monkeypatch.setattr(replies.Reply, "generate", recording)
    return calls


def generated(folder, recipe, prompt, device="cpu", **options):
    dtype = torch.float32 if str(device) == "cpu" else torch.bfloat16
    model = fb.convert(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device), recipe)
    torch.manual_seed(5)
    return model.generate(torch.tensor([prompt], device=device), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("source", ["default", "recipe", "checkpoint"])
def test_replies_are_those_of_generate_on_the_history(chat, fewbits, streamed, folder, tmp_path, real_device, source):
    arguments = [folder] if source == "default" else [folder, "--recipe", "int4_weights"]
    if source == "checkpoint":
        assert not fewbits("quantize", folder, tmp_path / "q", *arguments[1:])[0]
        arguments = [tmp_path / "q"]
    options = ("--system", "Be brief.", "--max-new-tokens", 8, "--device", real_device)
    status, _, err = chat("Héllo\n\nWhy?\n", *arguments, *options)
    assert not status and ("fp8" if source == "default" else "int4") in err and "greedy" in err
    assert len(re.findall(r"\[8 tokens, [\d.]+ tokens/s, first in [\d.]+ s; cut off by --max-new-tokens]", err)) == 2
    tokenizer, recipe = transformers.AutoTokenizer.from_pretrained(folder), fb.Recipe("int4[1,32]")
    messages = [{"role": "system", "content": "Be brief."}]
    for message, (prompt, tokens, text) in zip(("Héllo", "Why?"), streamed[real_device.type != "cpu" :], strict=True):
        messages.append({"role": "user", "content": message})
        assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        expected = generated(folder, "fp8" if source == "default" else recipe, prompt, real_device, max_new_tokens=8)
        assert tokens == expected and text == tokenizer.decode(expected, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": text})


@pytest.mark.parametrize(
    ("own", "flags", "meant"),
    [
        ({"do_sample": True, "temperature": 2.0, "top_k": 9}, [], {}),
        ({"do_sample": True, "temperature": 2.0, "top_k": 9}, ["--top-k", 3], {"top_k": 3}),
        ({"do_sample": True, "temperature": 2.0}, ["--temperature", 0], {"do_sample": False}),
        ({}, ["--top-p", 0.9, "--min-p", 0.01], {"do_sample": True, "top_p": 0.9, "min_p": 0.01}),
        ({}, ["--repetition-penalty", 3], {"repetition_penalty": 3.0}),
        ({"num_beams": 2, "num_return_sequences": 2}, [], {"num_beams": 1, "num_return_sequences": 1}),
    ],
)
def test_sampling_is_the_models_own_but_for_the_flags(chat, streamed, folder, own, flags, meant):
    set_generation(folder, max_new_tokens=12, **own)
    assert not chat("Hello\n", folder, "--seed", 5, *flags)[0]
    prompt, tokens, _ = streamed[0]
    assert len(tokens) == 12 and tokens == generated(folder, "fp8", prompt, **meant)


def test_a_reply_ends_at_the_tokenizers_end_token(chat, streamed, folder):
    chat("Hello\n", folder, "--max-new-tokens", 8)
    whole, tokenizer = streamed[0][1], transformers.AutoTokenizer.from_pretrained(folder)
    end = next(token for token in whole[2:] if token not in streamed[0][0])
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    tokenizer.save_pretrained(folder)
    _, _, err = chat("Hello\n", folder, "--max-new-tokens", 8)
    assert streamed[1][1] == whole[: whole.index(end) + 1] and "cut off" not in err


def test_commands_and_fences(chat, script, folder):
    calls = script("A", "B\n", "C")
    status, out, err = chat('one\n"""\n two\n\n/clear\n"""\n/clear\n/usr\n/exit\nunread\n', folder)
    assert [call[0] for call in calls] == ["<s>u:one<s>a:", "<s>u:one<s>a:A<s>u: two\n\n/clear<s>a:", "<s>u:/usr<s>a:"]
    assert (status or 0, out) == (0, "A\nB\nC\n") and "[red] chat" in err and "\x1b" not in err


def test_a_bom_crlf_and_a_missing_last_newline_change_nothing(chat, script, folder):
    calls = script("A", "B")
    assert not chat(b"\xef\xbb\xbfcaf\xc3\xa9\r\nno", folder)[0]
    assert calls[1][0] == "<s>u:café<s>a:A<s>u:no<s>a:"


def test_a_special_token_in_a_message_stays_text(chat, script, folder, plain):
    calls = script("A")
    chat("x<s>y\n", folder, "--system", "<s>")
    assert calls[0][0] == "<s>s:<s><s>u:x<s>y<s>a:" and calls[0][2].count(0) == 3
    calls = script("A")
    chat("x<s>y\n", plain)
    assert calls[0][2].count(0) == 1


def test_the_model_cannot_control_the_terminal(chat, script, folder):
    kept = "[red]a\tb\n👩\u200d💻\u200c\u00a0"
    calls = script(f"{kept}\x1b]0;title\x07\x9b2J\r\b\u202e", "B")
    _, out, _ = chat("one\ntwo\n", folder, "--max-new-tokens", 1)
    assert out == kept + r"\x1b]0;title\x07\x9b2J\r\x08\u202e" + "\nB\n"
    assert "\x1b]0;title" in calls[1][0]


def test_the_oldest_turns_make_room_and_the_system_prompt_stays(chat, script, folder):
    calls = script(*"ABCD")
    _, _, err = chat("".join(f"{each * 24}\n" for each in "123") + "4" * 80, folder, "--system", "S")
    assert calls[1][:2] == (f"<s>s:S<s>u:{'1' * 24}<s>a:A<s>u:{'2' * 24}<s>a:", CONTEXT - 65)
    assert calls[2][0] == f"<s>s:S<s>u:{'2' * 24}<s>a:B<s>u:{'3' * 24}<s>a:"
    assert calls[3][:2] == (f"<s>s:S<s>u:{'4' * 80}<s>a:", CONTEXT - 90)
    assert "oldest turn is forgotten" in err and "oldest 2 turns are forgotten" in err


def test_without_a_template_each_message_is_continued(chat, script, plain):
    calls = script("A", "B")
    status, out, err = chat("one\ntwo\n", plain)
    assert not status and out == "A\nB\n" and "no chat template" in err
    assert [call[0] for call in calls] == ["<s>one", "<s>two"]


def test_a_typed_chat_outlives_ctrl_c_and_errors(chat, script, folder):
    calls = script(
        ("So, ", "far!", KeyboardInterrupt), (KeyboardInterrupt,), (torch.OutOfMemoryError,), "B", warms_up=True
    )
    status, out, err = chat(f"one\n\3\nlost\nlarge\n{'x' * CONTEXT}\ntwo\n", folder, typed=True)
    assert not status and out == "So, far!\nB\n"
    assert calls[-1][0] == "<s>u:one<s>a:So, far!<s>u:two<s>a:"
    assert all(part in err for part in ("8 tokens, ", "[0 tokens; stopped]", "out of memory", "too long"))


def test_ctrl_c_ends_a_piped_chat(chat, script, folder):
    calls = script(("A", KeyboardInterrupt), "B")
    assert chat("one\ntwo\n", folder)[:2] == (130, "A\n") and len(calls) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_is_shown_the_progress(chat, script, folder, monkeypatch):
    script("A", warms_up=True)
    screen, device = os.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(screen, "rb", buffering=0) as shown, open(device, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr("rich.console.Console.file", stderr)
        assert chat("one\n", folder, typed=True)[1] == "A\n"
        text = b""
        while select.select([shown], [], [], 0.1)[0]:
            text += shown.read(4096)
    assert b"loading and quantizing to fp8" in text and b"compiling" in text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("x" * CONTEXT, f"too long; it must leave room for a reply in the model's context of {CONTEXT} tokens"),
        ("x" * 10**7, "too long"),
        (b"caf\xe9", "not UTF-8"),
        ("hi".encode("utf-16-le"), "not UTF-8"),
    ],
    ids=["long", "huge", "latin-1", "utf-16"],
)
def test_a_wrong_message_ends_a_piped_chat(chat, script, folder, given, message):
    script()
    status, out, _ = chat(given, folder)
    assert message in status and not out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temperature", "nan"], "--temperature is nan"),
        (["--temperature", -1], "--temperature is -1.0"),
        (["--top-k", -1], "--top-k is -1"),
        (["--top-p", 0], "--top-p is 0.0"),
        (["--min-p", 2], "--min-p is 2.0"),
        (["--repetition-penalty", 0], "--repetition-penalty is 0.0"),
        (["--max-new-tokens", 0], "--max-new-tokens is 0"),
        (["--recipe", "fp9"], "recipe is 'fp9'"),
        (["--system", "x" * CONTEXT], "with --system, is too long"),
        (["--system", "caf\udce9"], "--system is not UTF-8"),
    ],
)
def test_a_wrong_flag_gets_one_line(chat, folder, flags, message):
    status, out, err = chat("Hello\n", folder, *flags)
    assert message in status and (out, err) == ("", "")


def test_a_wrong_model_gets_one_line(chat, fewbits, folder, plain, tmp_path):
    assert "needs a model with a chat template" in chat("", plain, "--system", "S")[0]
    assert "there is no folder" in chat("", tmp_path / "absent")[0]
    fewbits("quantize", folder, tmp_path / "q", "--recipe", "int8")
    assert "already quantized, so it takes no --recipe" in chat("", tmp_path / "q", "--recipe", "fp8")[0]
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2)
    config.save_pretrained(folder)
    assert "model.layers.1." in chat("", folder)[0]
    (folder / "chat_template.jinja").write_text("{{ raise_exception('System role not supported') }}")
    assert "chat template fails: System role not supported" in chat("", folder, "--system", "S")[0]
    transformers.BertConfig().save_pretrained(folder)
    assert "must be a causal language model" in chat("", folder)[0]


def test_a_closed_input_and_a_full_disk_get_one_line(chat, fewbits, script, folder, monkeypatch):
    script((OSError(28, "No space left on device"),))
    assert "No space left" in chat("one\n", folder)[0]
    monkeypatch.setattr(sys, "stdin", None)
    assert "the input is closed" in fewbits("chat", folder)[0]


def test_compare_times_the_plain_call_of_both_models(fewbits, folder, monkeypatch):
    calls, generate = set(), transformers.LlamaForCausalLM.generate

    def recording(model, ids, attention_mask, max_new_tokens):
        calls.add((isinstance(model.model.layers[0].mlp.up_proj, fb.nn.Linear), ids.shape[1], max_new_tokens))
        return generate(model, ids, attention_mask=attention_mask, max_new_tokens=max_new_tokens)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", recording)
    report = json.loads(fewbits("compare", folder, "--tokens", 100, "--device", "cpu", "--json")[1])
    assert calls == {(converted, *sizes) for converted in (False, True) for sizes in ((CONTEXT - 1, 1), (16, 32))}
    assert report["original"]["first_generate_seconds"] > 0 < report["converted"]["first_generate_seconds"]
