"""When a piped `fewbits chat` gives its first token, and its memory: `python -m benchmarks.first_token MODEL [FLAGS]`.

Time counts from the end of the imports. Memory is what is resident beyond the imports of PyTorch and transformers, so
it includes ours and LLVM's. Run it twice, so that the kernels are on disk. It reads Linux's /proc.
"""

import io
import sys
import time
from pathlib import Path
from typing import Any

import transformers

FIELDS = "VmRSS", "RssFile", "VmHWM"


def megabytes(field: str) -> float:
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)]
    return int(line.split()[1]) * 1024 / 1e6


def main() -> None:
    assert transformers.AutoTokenizer and transformers.AutoModelForCausalLM and transformers.LlamaForCausalLM
    before = {field: megabytes(field) for field in FIELDS[:2]}
    import fewbits._kernels.cpu
    import fewbits.integrations._generation.entry
    import fewbits.integrations.transformers  # noqa: F401
    from fewbits._cli.chat.replies import Reply
    from fewbits._cli.commands import app
    from fewbits._cli.measures import size

    start, imports, generate = time.perf_counter(), megabytes("VmRSS") - before["VmRSS"], Reply.generate

    def measured(reply: Reply, model: Any, *arguments: Any) -> None:
        generate(reply, model, *arguments)
        assert len(reply.tokens) > 1, "the reply is too short to have run a step"
        print(
            f"\nfirst token at {reply._arrivals[1][0] - start:.2f} s, second at {reply._arrivals[2][0] - start:.2f} s"
        )
        held, files, peak = (megabytes(field) - before.get(field, before["VmRSS"]) for field in FIELDS)
        print(f"weights {size(model) / 1e6:.0f} MB, memory {held:.0f} MB, and {peak:.0f} MB at its peak")
        print(f"of the memory, {files:.0f} MB are pages of files, and {imports:.0f} MB came with our imports")

    Reply.generate, sys.stdin = measured, io.StringIO("Name three rivers.\n")  # type: ignore[method-assign, assignment]
    app(["chat", "--device", "cpu", "--max-new-tokens", "32", *sys.argv[1:]])


if __name__ == "__main__":
    main()
