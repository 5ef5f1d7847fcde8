"""`paged_attention` on every backend, against float64 without pages."""

import random
from itertools import product

import pytest
import torch
from attention_check import assert_attention, attend_paged, paged
from tensors import assert_same_bits, in_layout, operand, poisoned

import fewbits as fb
from fewbits._reference import exact
from fewbits._reference.operations import paged_attention as reference

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
HAS_GPU = torch.cuda.is_available()
KINDS = {
    "bf16": BF16,
    "f32": F32,
    "fp8 cache": (BF16, "fp8_tensor", "fp8_tensor"),
    "fp8 token scales": (BF16, "fp8_row", "fp8_row"),
    "int8 cache": (F16, "int8_row", "int8_row"),
    "fp8": ("fp8_tensor",) * 3,
}
# Each request's queries and keys: decodes, a prefill, a chunk, drafts, and requests that lack one or the other.
DECODES = [(1, 1), (1, 700), (0, 50), (1, 0), (2, 129), (1, 16)]
MIXED = [(1, 70), (70, 70), (0, 5), (20, 600), (3, 41), (1, 0)]


@pytest.fixture(autouse=True)
def few_processors():
    """The interpreter is slow even for CTAs that have nothing to do."""
    with fb.options(processors=None if HAS_GPU else 2):
        yield


@pytest.fixture
def mixed(request):
    """In the interpreter, one that is short but still has both kinds of request."""
    is_interpreted = request.node.get_closest_marker("triton") and not HAS_GPU
    return [(1, 20), (0, 5), (0, 0), (9, 140), (1, 0)] if is_interpreted else MIXED


def size_for(device):
    """That of the tuned kernels on a GPU, and a quick one in the interpreter."""
    return 128 if device.type == "cuda" else 32


def test_the_reference_backend():
    with fb.options(backend="reference"):
        attend_paged(paged("cpu", KINDS["fp8 token scales"], MIXED, page=5, padding=2), window=30, sinks=torch.randn(4))


@pytest.mark.parametrize("kinds", KINDS)
def test_a_mixed_batch_of_every_kind(device, kinds):
    attend_paged(paged(device, KINDS[kinds], MIXED, size=size_for(device), padding=3))


@pytest.mark.parametrize(
    ("kind", "heads"),
    [(F16, (3, 3)), (fb.Format("int8", None), (16, 1)), (fb.Format("e4m3", (-1, 1, -1, -1)), (16, 2))],
    ids=["f16", "int8 layer", "fp8 heads"],
)
def test_other_scales_and_groups(real_device, kind, heads):
    attend_paged(paged(real_device, (F16, kind, kind), MIXED, heads, size_for(real_device)))


@pytest.mark.gpu
@pytest.mark.parametrize(("page", "window"), [(16, None), (64, 200)])
def test_more_tiles_in_fp8_than_processors(page, window):
    requests = [*MIXED, (1500, 1500), (700, 2011), (129, 129)]
    attend_paged(paged("cuda", KINDS["fp8"], requests, (8, 2), 128, page=page), window=window)


def test_latent_pages_with_a_scale_for_the_layer(real_device):
    attend_paged(paged(real_device, KINDS["fp8 cache"], DECODES, (16, 1), 576, 512, latent=True), scale=0.07)


@pytest.mark.parametrize("page", [1, 24, 256])
def test_page_sizes(device, mixed, page):
    attend_paged(paged(device, KINDS["fp8 token scales"], mixed, page=page), causal=page != 256)


@pytest.mark.parametrize(("size", "v_size"), [(5, 3), (80, 80), (192, 128), (512, 512)])
def test_head_sizes(device, size, v_size):
    attend_paged(paged(device, BF16, [(1, 40), (9, 75)], (2, 1), size, v_size))


@pytest.mark.parametrize("kinds", ["bf16", "fp8 token scales"])
@pytest.mark.parametrize("heads", [16, 72])
def test_latent_attention(device, kinds, heads):
    requests = [*DECODES, (3, 200)] if device.type == "cuda" else [(1, 40), (1, 0)]
    attend_paged(paged(device, KINDS[kinds], requests, (heads, 1), 576, 512, latent=True), scale=0.07)


def test_values_that_only_look_like_part_of_the_keys_are_read(device):
    case = paged(device, BF16, [(1, 40)], (16, 1), 576, 512, latent=True)
    q, k, _, *counts = case.arguments
    assert_attention(
        fb.paged_attention(q, k, (-k)[..., :512], *counts).transpose(0, 1)[None],
        *case.requests[0][:2],
        -case.requests[0][2],
    )


def test_windows_caps_and_sinks_with_the_pages_before_the_window_gone(device, mixed):
    case = paged(device, KINDS["fp8 token scales"], mixed, size=size_for(device), padding=1)
    _, k, v, table, starts, lengths = case.arguments
    gone = (torch.arange(table.shape[1], device=device) + 1) * 16 <= (lengths - starts.diff() + 1 - 33)[:, None]
    for part in (k.scale, v.scale):
        part[table[gone].long()] = torch.nan
    table[3, :5] = -1
    sinks = torch.tensor([-torch.inf, 0, 3, 200], device=device)
    attend_paged(case, window=33, softcap=1.5, sinks=sinks, scale=0.25)
    _, lse = fb.paged_attention(*case.arguments, window=33, softcap=1.5, sinks=sinks, return_lse=True)
    assert torch.equal(lse[-2:], sinks.expand(2, -1))  # a request without keys, and a query without a request


@pytest.mark.parametrize("layout", ["side by side", "misaligned"])
def test_layouts(device, mixed, layout):
    case = paged(device, BF16, mixed, size=size_for(device))
    q, k, v, table, starts, lengths = case.arguments
    if layout == "side by side":  # and token by token, as in vLLM
        k, v = torch.cat([k, v], 3).transpose(1, 2).contiguous().transpose(1, 2).chunk(2, 3)
    else:
        q, k, v = (in_layout(each, layout) for each in (q, k, v))
    counts = [torch.stack([each, each - 9], -1)[..., 0] for each in (table, starts, lengths)]
    attend_paged(case._replace(arguments=(q, k, v, *counts)))


def test_requests_share_pages(device):
    case = paged(device, BF16, [(1, 100), (30, 64)], size=size_for(device))
    case.arguments[3][1] = case.arguments[3][0]
    case.requests[1] = (case.requests[1][0], *[each[:, :, :64] for each in case.requests[0][1:]])
    attend_paged(case)


def test_scores_of_any_size(device, mixed):
    case = paged(device, BF16, mixed, size=size_for(device))
    expected = reference(*case.arguments, scale=3e12, return_lse=True)
    for found, wanted in zip(
        fb.paged_attention(*case.arguments, scale=3e12, return_lse=True, to=F32), expected, strict=True
    ):
        torch.testing.assert_close(found, wanted.float(), rtol=2**-14, atol=0)  # each row is one value


@pytest.mark.parametrize(
    ("tokens", "requests", "width", "pages"), [(0, 2, 1, 1), (2, 0, 1, 1), (2, 1, 0, 1), (2, 1, 1, 0)]
)
def test_nothing_to_attend_with_or_to(device, tokens, requests, width, pages):
    q, k = torch.ones(tokens, 2, 8, device=device), torch.ones(pages, 1, 4, 8, device=device)
    counts = [
        torch.zeros(shape, dtype=torch.int32, device=device) for shape in ((requests, width), requests + 1, requests)
    ]
    out, lse = fb.paged_attention(q, k, k, *counts, return_lse=True, out=poisoned(*q.shape, device=device))
    assert out.shape == q.shape and not out.any() and lse.shape == q.shape[:2] and lse.isneginf().all()


def test_a_quantized_result(real_device):
    arguments = paged(real_device, BF16, DECODES, size=size_for(real_device), padding=1).arguments
    plain, lse = fb.paged_attention(*arguments, to=F32, return_lse=True)
    quantized, same = fb.paged_attention(*arguments, to="fp8_tensor", return_lse=True)
    assert_same_bits(quantized, fb.quantize(plain, "fp8_tensor")), assert_same_bits(same, lse)


def test_a_query_has_the_same_bits_in_any_batch(device):
    case = paged(device, KINDS["fp8 token scales"], [(1, 70), (20, 300)])
    q, k, v, table, starts, lengths = case.arguments
    with fb.options(batch_invariant=True):
        whole = attend_paged(case, window=200)
        alone = fb.paged_attention(q[15:16], k, v, table[1:], starts[:2], lengths[1:] - 5, window=200, to=F32)
    assert_same_bits(alone, whole[15:16])


def test_random_batches(real_device):
    for count in (1, 7, 300):
        lengths = [random.randint(0, random.choice([20, 200, 3000 if count < 100 else 300])) for _ in range(count)]
        requests = [
            (min(n, random.choice([0, 1, 1, 1, 4, random.randint(1, 200 if count < 100 else 9)])), n) for n in lengths
        ]
        attend_paged(paged(real_device, BF16, [*requests, (1, 9)], size=size_for(real_device)))


@pytest.mark.parametrize("kinds", ["bf16", "fp8 cache", "fp8"])
def test_one_key_among_128k_holds_half_of_the_weight(real_device, kinds):
    """Each of the others has 2^-17 of its weight, which a sum in an FP8 instruction would lose. All is exact in FP8."""
    size, pages = size_for(real_device), 1 << 13
    for queries in (1, 40) if real_device.type == "cuda" else (1,):
        q, k = (torch.zeros(shape, device=real_device) for shape in ((queries, 4, size), (3, 2, 16, size)))
        v = torch.ones_like(k)
        q[..., 0], k[1, :, 3, 0], v[1, :, 3] = 1, 1, -3
        table = torch.zeros(1, pages, dtype=torch.int32, device=real_device)
        table[0, -9] = 1
        kind = KINDS[kinds] if kinds != "bf16" else (BF16,) * 3
        given = [
            x.to(to) if to is BF16 else fb.quantize(x, to, scale=1.0) for x, to in zip((q, k, v), kind, strict=True)
        ]
        counts = [torch.tensor(each, dtype=torch.int32, device=real_device) for each in ([0, queries], [16 * pages])]
        for processors in (None, 1):  # with one, few CTAs share the keys
            with fb.options(processors=processors):
                out, lse = fb.paged_attention(
                    *given, table, *counts, scale=17 * 0.6931471805599453, to=F32, return_lse=True
                )
            # The later queries lack up to 39 of the faint keys.
            torch.testing.assert_close(out, torch.full_like(out, -1), rtol=2**-9, atol=0)
            torch.testing.assert_close(lse, torch.full_like(lse, 18 * 0.6931471805599453), rtol=0, atol=2**-10)


def test_a_cache_of_more_than_2_to_the_31_bytes(real_device):
    case = paged(real_device, BF16, [(1, 30), (20, 30)], size=size_for(real_device))
    q, k, v, *counts = case.arguments
    memory = torch.empty((len(k) << 29) + 2 * k[0].numel(), dtype=BF16, device=real_device)
    far = [
        memory[i * k[0].numel() :].as_strided(k.shape, (1 << 29, *k.stride()[1:])).copy_(x)
        for i, x in enumerate((k, v))
    ]
    attend_paged(case._replace(arguments=(q, *far, *counts)))
    new = torch.randn(2, 1, *k.shape[1::2], dtype=BF16, device=real_device)
    fb.write_pages(*new, *far, torch.tensor([len(k) * 16 - 1], device=real_device))
    assert_same_bits(torch.stack([each[-1:, :, -1] for each in far]), new)


def test_scratch_memory_does_not_grow_with_the_cache(real_device):
    def workspace(pages):
        q, k = (torch.empty(shape, dtype=BF16, device=real_device) for shape in ((99, 4, 32), (2, pages, 2, 16, 32)))
        counts = [torch.zeros(shape, dtype=torch.int32, device=real_device) for shape in ((3, pages), 4, 3)]
        return fb.explain(fb.paged_attention, q, *k, *counts).workspace

    assert workspace(1 << 16) == workspace(1 << 12)


@pytest.mark.parametrize(
    ("backend", "kind", "is_latent"),
    [
        pytest.param("portable", BF16, False, marks=[pytest.mark.triton] + [pytest.mark.gpu] * HAS_GPU),
        *[
            pytest.param("hopper", *each, marks=pytest.mark.hopper)
            for each in product((BF16, "fp8_row"), (False, True))
        ],
    ],
    ids=str,
)
def test_a_gpu_clamps_counts_and_reads_zeros_for_pages_that_do_not_exist(backend, kind, is_latent):
    device = torch.device("cuda" if HAS_GPU else "cpu")
    heads, kv_heads, size = (8, 1, 576) if is_latent else (4, 2, size_for(device))
    q = operand(33, heads, size, kind=BF16, device=device)
    k, v = (operand(18, kv_heads, 16, size, kind=kind, device=device) for _ in range(2))
    v = k[..., :512] if is_latent else v
    table = torch.randperm(18, dtype=torch.int32, device=device).view(3, 6)
    table[0, 1], table[1, 0], table[1, 2] = -1, 18, -(1 << 31)
    starts, lengths = table.new_tensor([-5, 1, 31, 1 << 30]), table.new_tensor([70, 64, 1 << 30])
    with fb.options(backend=backend):
        found, _ = fb.paged_attention(q, k, v, table, starts, lengths, to=F32, return_lse=True)
        expected, bulk = (reference(q, exact(k), x, table, starts, lengths) for x in (exact(v), exact(v).abs()))
        assert ((found - expected).abs() <= 2**-7 * bulk).all()  # the weights' rounding, twice over
        # Requests that overlap have no defined result, but write nothing outside it.
        out = poisoned(len(q) + 2, heads, v.shape[3], device=device, dtype=F32)
        fb.paged_attention(q, k, v, table, starts.new_tensor([0, 33, 0, 33]), lengths, out=out[1:-1], return_lse=True)
    assert out[0].isnan().all() and out[-1].isnan().all()


def test_torch_compile(real_device):
    def call(q, k, *counts):
        return fb.paged_attention(q, k, k[..., :512], *counts, return_lse=True)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for requests in ([(1, 20), (1, 5)], [(1, 9), (1, 70), (1, 3)]):
        q, k, _, *counts = paged(real_device, BF16, requests, (16, 1), 576, 512, latent=True).arguments
        for found, expected in zip(compiled(q, k, *counts), call(q, k, *counts), strict=True):
            assert_same_bits(found, expected)


@pytest.mark.gpu
def test_one_graph_serves_any_lengths():
    q, k, v, table, starts, lengths = paged("cuda", BF16, [(50, 2000)] * 6, size=128).arguments
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = fb.paged_attention(q, k, v, table, starts, lengths, to=F32, return_lse=True)
    for edges in ([0, 1, 2, 3, 4, 5, 6], [0, 0, 290, 291, 291, 295, 300], [0] * 7, [2, 9, 100, 101, 230, 231, 232]):
        starts.copy_(torch.tensor(edges)), lengths.random_(0, 2001)
        graph.replay()
        expected, size = (reference(q, k, values, table, starts, lengths) for values in (v, v.abs()))
        assert ((out - expected).abs() <= 2**-7 * size).all()  # the weights' rounding, twice over


def _bad_calls():
    good = dict(
        zip(
            ("q", "k_pages", "v_pages", "table", "starts", "lengths"),
            paged("cpu", BF16, [(1, 20), (2, 9)]).arguments,
            strict=True,
        )
    )
    q, k, v, table, starts, lengths = good.values()
    cases = [
        ({"q": q[None]}, r"q has shape \(1, 3, 4, 32\); it must be \[tokens, heads, size\]"),
        ({"k_pages": k[0]}, r"it must be \[pages, heads, page size, size\]"),
        ({"k_pages": k[..., :8]}, r"k_pages has shape \(6, 2, 16, 8\)"),
        ({"v_pages": v[:, :, :8]}, r"v_pages has shape \(6, 2, 8, 32\)"),
        ({"k_pages": k[:, :, :0], "v_pages": v[:, :, :0]}, "a page must hold at least one token"),
        ({"v_pages": v.new_empty(6, 2, 16, 513)}, "v_pages has heads of size 513"),
        ({"v_pages": v.half()}, "v_pages has dtype torch.float16"),
        ({"table": table.long()}, "table has dtype torch.int64"),
        ({"table": table[0]}, r"table has shape \(3,\)"),
        ({"table": table[:, :1].expand(2, 1 << 21)}, "it must have room for at most 16777216"),
        ({"table": table.to("meta")}, "table is on meta"),
        ({"starts": starts[:2]}, r"starts has shape \(2,\)"),
        ({"starts": [0, 1, 3]}, "starts is a list"),
        ({"lengths": lengths[:1]}, r"lengths has shape \(1,\)"),
        ({"window": 3, "causal": False}, "come with causal=True"),
        ({"starts": starts.new_tensor([0, 2, 1])}, r"starts\[2\] is 1"),
        ({"starts": starts + 1}, r"starts\[2\] is 4"),
        ({"starts": starts - 1}, r"starts\[0\] is -1"),
        ({"lengths": lengths + 29}, r"lengths\[0\] is 49; it must be from 0 to the table's 48"),
        ({"lengths": lengths - 10}, r"lengths\[1\] is -1"),
        ({"table": table * 0 + 6}, r"table\[0, 0\] is 6; a page in use must be from 0 to 5"),
        ({"table": table * 0 - 1}, r"table\[0, 0\] is -1"),
    ]
    return [(good | changes, message) for changes, message in cases]


def test_bad_arguments_are_named():
    for arguments, message in _bad_calls():
        with pytest.raises((ValueError, TypeError), match=message):
            fb.paged_attention(**arguments)
