"""Attention over shuffled pages of 16, against FlashInfer's kernels where it is installed."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import fewbits as fb
from benchmarks.timing import race_eagerly, race_graphs, sets_for
from fewbits._reference.operations import paged_attention as reference

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
PAGE, SIZE, LATENT, ROTARY = 16, 128, 512, 64
POOL = 1 << 32  # elements, of which every case takes its pages
HEADS = [(8, 8), (32, 8), (64, 8), (64, 4)]
DECODE = [(1, 1024), (1, 32768), (1, 131072), (16, 2048), (8, 131072), (64, 4096), (256, 1024)]  # batch, longest
MLA = [(1, 32768), (32, 8192), (128, 8192)]
PREFILL = {  # each request's queries and keys
    "1 x 1024": [(1024, 1024)],
    "1 x 4096": [(4096, 4096)],
    "1 x 16384": [(16384, 16384)],
    "16 prompts": [(n, n) for n in range(150, 2500, 150)],
    "chunk of 512 at 32768": [(512, 32768)],
    "chunk of 2048, 63 decodes": [(1, n) for n in range(500, 6800, 100)] + [(2048, 8192)],
    "32 x 4 drafts": [(4, n) for n in range(1000, 9000, 250)],
}
CHECKED = 32  # the last queries of the last request
ROUNDS, REST = 5, 0.003
Call = Callable[..., torch.Tensor]  # of the queries, the keys' pages and the values'


class Batch(NamedTuple):
    table: torch.Tensor
    starts: torch.Tensor
    lengths: torch.Tensor
    used: torch.Tensor  # the pages of all requests, one after another
    page_starts: torch.Tensor

    @property
    def last_page(self) -> torch.Tensor:
        return (self.lengths - 1) % PAGE + 1


@cache
def flashinfer() -> Any:
    return find_spec("flashinfer") and import_module("flashinfer")


@cache
def pool(dtype: torch.dtype) -> torch.Tensor:
    elements = torch.empty(POOL, dtype=dtype, device="cuda")
    for part in elements.chunk(16):
        part.copy_(torch.randn(part.shape, dtype=BF16, device="cuda"))
    return elements


@cache
def copy_rate() -> float:
    """The bytes that a device copy reads and writes in a microsecond."""
    source, target = torch.zeros(2, 1 << 31, dtype=torch.uint8, device="cuda")
    return 2 * len(source) / race_eagerly({"copy": [partial(target.copy_, source)]}, ROUNDS)["copy"]


def workspace() -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def ragged(batch: int, longest: int) -> list[tuple[int, int]]:
    """Decodes with from 0.05 to 1 times the longest's keys."""
    shares = 0.05 + 0.95 * torch.rand(batch - 1, generator=torch.Generator().manual_seed(batch))
    return [(1, int(longest * share)) for share in [*shares.tolist(), 1]]


def batch_of(requests: Sequence[tuple[int, int]]) -> Batch:
    queries, lengths = torch.tensor(requests).T
    counts = -(-lengths // PAGE)
    used = torch.randperm(int(counts.sum()))
    table = torch.nn.utils.rnn.pad_sequence(list(used.split(counts.tolist())), batch_first=True)
    starts, page_starts = (F.pad(each.cumsum(0), (1, 0)) for each in (queries, counts))
    return Batch(*[each.int().cuda() for each in (table, starts, lengths, used, page_starts)])


def caches(batch: Batch, dtype: torch.dtype, heads: int, size: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Enough that none is in L2 when its turn comes."""
    shape = (1 if size > LATENT else 2, len(batch.used), heads, PAGE, size)
    elements = torch.Size(shape).numel()
    count = min(sets_for(elements * dtype.itemsize), 96, POOL // elements, max(POOL // 4 // elements, 2))
    return [(each[0], each[-1, ..., :LATENT]) for each in pool(dtype)[: count * elements].view(count, *shape)]


def scaled(x: torch.Tensor, by_token: bool = False) -> Any:
    if x.dtype != E4M3:
        return x
    return fb.QTensor(
        x, torch.ones((*x.shape[:-1], 1) if by_token else (), device="cuda"), "fp8_row" if by_token else "fp8_tensor"
    )


def ours(batch: Batch, q: torch.Tensor, sets: Sequence[Any], by_token: bool = False) -> list[Callable[[], Any]]:
    return [partial(fb.paged_attention, scaled(q), *[scaled(x, by_token) for x in each], *batch[:3]) for each in sets]


def row(
    name: str, shape: Any, batch: Batch, q: torch.Tensor, sets: Sequence[Any], calls: dict[str, Any]
) -> dict[str, Any]:
    """An error is the norm of the difference from float64 on the same operands, over the norm of that."""
    count = min(CHECKED, int(batch.starts.diff()[-1]))
    last = batch.table[-1:], torch.tensor([0, count], device="cuda"), batch.lengths[-1:]
    expected = torch.cat([_expected(q[-count:], sets[0], last, head) for head in (0, -1)], 1)
    group = q.shape[1] // sets[0][0].shape[1]
    errors = {}
    for contender, each in calls.items():
        result = each[0]().view(len(q), q.shape[1], -1)[-count:]
        errors[contender] = float(
            (torch.cat([result[:, :group], result[:, -group:]], 1) - expected).norm() / expected.norm()
        )
    # The weights and the result are rounded to 16 bits, or the weights to FP8.
    assert errors["fewbits"] < (2**-5 if q.dtype == E4M3 else 2**-7), errors
    k, v = sets[0]
    nbytes = int(batch.lengths.sum()) * k.shape[1] * (k.shape[3] + (k.shape[3] <= LATENT) * v.shape[3]) * k.itemsize
    times = race_graphs(calls, ROUNDS, REST)
    return {
        "name": name,
        "shape": shape,
        "times": times,
        "errors": {n: round(e, 4) for n, e in errors.items()},
        "bytes": nbytes,
        "limit": round(nbytes / copy_rate(), 2),
    }


def _expected(
    q: torch.Tensor, pages: Sequence[torch.Tensor], request: Sequence[torch.Tensor], head: int
) -> torch.Tensor:
    """For one KV head. Its group's heads are taken one by one, which keeps float64 copies of the keys few."""
    group = q.view(len(q), pages[0].shape[1], -1, q.shape[2])[:, head].float()
    k, v = (each.view(torch.uint8)[request[0][0].long(), head, None].view(each.dtype).float() for each in pages)
    table = torch.arange(len(k), device="cuda")[None]
    if len(q) == 1:
        rows = torch.tensor([0, group.shape[1]], device="cuda")
        return reference(group.transpose(0, 1), k, v, table, rows, request[2], causal=False).transpose(0, 1)
    return reference(group, k, v, table, *request[1:])


def decode_row(dtype: torch.dtype, heads: tuple[int, int], count: int, longest: int) -> dict[str, Any]:
    batch, q = batch_of(ragged(count, longest)), torch.randn(count, heads[0], SIZE, dtype=BF16, device="cuda")
    sets = caches(batch, dtype, heads[1], SIZE)
    calls = {"fewbits": ours(batch, q, sets)}
    if flashinfer():
        xqa = partial(flashinfer().decode.xqa_batch_decode_with_kv_cache, kv_layout="HND")
        rest = workspace(), batch.table, batch.lengths.to(torch.uint32), longest, SIZE**-0.5
        calls["XQA"] = [partial(xqa, q, each, *rest) for each in sets]
        for name in ["FA2", "CUDA cores"][: 1 + (heads[0] == heads[1])]:
            options = {"use_tensor_cores": name == "FA2", "backend": "fa2"}
            peer = flashinfer().BatchDecodeWithPagedKVCacheWrapper(workspace(), "HND", **options)
            peer.plan(
                batch.page_starts, batch.used, batch.last_page, *heads, SIZE, PAGE, q_data_type=BF16, kv_data_type=dtype
            )
            calls[name] = [partial(peer.run, q, each) for each in sets]
    return row("FP8" if dtype == E4M3 else "bf16", (count, *heads, longest), batch, q, sets, calls)


def prefill_row(
    name: str, q_dtype: torch.dtype, dtype: torch.dtype, heads: tuple[int, int] = (32, 8)
) -> dict[str, Any]:
    batch = batch_of(PREFILL[name])
    q = torch.randn(int(batch.starts[-1]), heads[0], SIZE, device="cuda").to(q_dtype)
    sets = caches(batch, dtype, heads[1], SIZE)[: 8 if len(q) <= 1024 else 2]
    calls = {"fewbits": ours(batch, q, sets)}
    if q_dtype != dtype:
        calls["token scales"] = ours(batch, q, sets, by_token=True)
        calls["bf16 cache"] = ours(batch, q, [[x.to(BF16) for x in each] for each in sets])
    elif flashinfer():
        peer = flashinfer().BatchPrefillWithPagedKVCacheWrapper(workspace(), "HND", backend="fa3")
        types = {"q_data_type": dtype, "kv_data_type": dtype, "o_data_type": BF16}
        peer.plan(
            batch.starts, batch.page_starts, batch.used, batch.last_page, *heads, SIZE, PAGE, causal=True, **types
        )
        scales = [torch.ones(count, device="cuda") for count in (heads[0], heads[1], heads[1])] * (dtype == E4M3)
        calls["FA3"] = [partial(peer.run, q, each, *scales) for each in sets]
    return row(name, (len(batch.table), *heads, len(q)), batch, q, sets, calls)


def latent_row(dtype: torch.dtype, heads: int, count: int, longest: int) -> dict[str, Any]:
    batch, q = batch_of(ragged(count, longest)), torch.randn(count, heads, LATENT + ROTARY, dtype=BF16, device="cuda")
    sets = caches(batch, dtype, 1, LATENT + ROTARY)
    calls = {"fewbits": ours(batch, q, sets)}
    for backend in ("fa2", "fa3") if flashinfer() and dtype == BF16 else ():
        peer = flashinfer().mla.BatchMLAPagedAttentionWrapper(workspace(), backend=backend)
        sizes = heads, LATENT, ROTARY, PAGE, False, (LATENT + ROTARY) ** -0.5, BF16, BF16
        peer.plan(batch.starts, batch.page_starts, batch.used, batch.lengths, *sizes)
        parts = q[..., :LATENT], q[..., LATENT:]
        calls[backend.upper()] = [partial(peer.run, *parts, v[:, 0], k[:, 0, :, LATENT:]) for k, v in sets]
    return row("FP8" if dtype == E4M3 else "bf16", (count, heads, longest), batch, q, sets, calls)


def dense_fp8_row(length: int, causal: bool) -> dict[str, Any]:
    """FlashInfer's FP8 kernel is faster without pages."""
    q, k, v = (torch.randn(length, heads, SIZE, device="cuda").to(E4M3) for heads in (32, 8, 8))
    by_head = [scaled(each.transpose(0, 1)[None]) for each in (q, k, v)]
    calls = {"fewbits": [lambda: fb.attention(*by_head, causal=causal)[0].transpose(0, 1)] * 2}
    if flashinfer():
        scales = [torch.ones(each.shape[1], device="cuda") for each in (q, k, v)]
        peer = partial(flashinfer().single_prefill_with_kv_cache, causal=causal, backend="fa3", o_dtype=BF16)
        calls["FA3"] = [partial(peer, q, k, v, *scales)] * 2
    with fb.options(backend="reference"):
        expected = fb.attention(by_head[0][:, :, -CHECKED:], *by_head[1:], causal=causal, to=torch.float32)[
            0
        ].transpose(0, 1)
    errors = {
        name: round(float((each[0]()[-CHECKED:] - expected).norm() / expected.norm()), 4)
        for name, each in calls.items()
    }
    assert errors["fewbits"] < 2**-5, errors  # the weights are rounded to FP8
    name = "causal" if causal else "all keys"
    return {"name": name, "shape": (1, 32, 8, length), "times": race_graphs(calls, ROUNDS, REST), "errors": errors}


def measure_dense_fp8() -> Iterator[dict[str, Any]]:
    yield from (dense_fp8_row(*each) for each in ((1024, True), (4096, True), (16384, True), (16384, False)))


def measure_decode() -> Iterator[dict[str, Any]]:
    yield from (decode_row(dtype, heads, *shape) for dtype in (E4M3, BF16) for heads in HEADS for shape in DECODE)


def measure_prefill(q_dtype: torch.dtype, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    yield from (prefill_row(name, q_dtype, dtype) for name in list(PREFILL)[: None if q_dtype == dtype == BF16 else 4])


def measure_latent() -> Iterator[dict[str, Any]]:
    yield from (latent_row(dtype, heads, *shape) for dtype in (BF16, E4M3) for heads in (16, 128) for shape in MLA)
