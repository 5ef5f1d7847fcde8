"""`attention` on every backend, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from attention_check import assert_attention, attend, operands
from tensors import LAYOUTS, assert_same_bits, in_layout, poisoned, relaid

import fewbits as fb
from fewbits._reference.operations import attention as reference

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
E5M2_ROW, INT8_TENSOR = fb.Format("e5m2", (1, -1)), fb.Format("int8", None)
KINDS = {
    "bf16": BF16,
    "f16": F16,
    "f32": F32,
    "fp8 cache": (BF16, "fp8_row", "fp8_row"),
    "int8 cache": (F16, "int8_row", "int8_row"),
    "tensor scales": (BF16, INT8_TENSOR, "fp8_tensor"),
    "fp8": ("fp8_row", "fp8_row", "fp8_row"),
    "fp8 tensors": ("fp8_tensor", "fp8_tensor", "fp8_tensor"),
    "mixed": ("fp8_row", E5M2_ROW, F16),
    "blocks": ("int8_row", fb.Format("e4m3", (-1, -1)), fb.Format("e4m3", (2, 2, 16, -1), scale="e8m0")),
}
SHAPES = {"decode": (1, 300), "prefill": (70, 170)}  # with two heads to a key, the second fills more than 128 rows
shapes = pytest.mark.parametrize("lengths", SHAPES.values(), ids=SHAPES)


def test_the_reference_agrees_with_pytorch():
    q, k, v = (each.double() for each in operands("cpu", F32))
    mask = torch.randn(4, 5, 70).double()
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(reference(q, k, v, mask=mask, scale=0.3), expected)
    band = torch.ones(5, 70, dtype=torch.bool).tril(65).triu(57)
    expected = F.scaled_dot_product_attention(q, k, v, band, enable_gqa=True)
    torch.testing.assert_close(reference(q, k, v, causal=True, window=9), expected)


def test_the_reference_backend():
    extras = {"lengths": torch.tensor([9, 70]), "sinks": torch.randn(4), "softcap": 2.0, "window": 20}
    with fb.options(backend="reference"):
        attend(*operands("cpu", KINDS["blocks"]), causal=True, **extras)


@shapes
@pytest.mark.parametrize("kinds", KINDS)
def test_every_kind_of_operand(device, kinds, lengths):
    attend(*operands(device, KINDS[kinds], lengths=lengths), causal=True)


@shapes
@pytest.mark.parametrize("kinds", ["bf16", "fp8"])
@pytest.mark.parametrize(("size", "v_size"), [(1, 3), (80, 80), (128, 128), (192, 128), (256, 256), (576, 512)])
def test_head_sizes(device, kinds, size, v_size, lengths):
    attend(*operands(device, KINDS[kinds], 1, (3, 1), lengths, size, v_size), dtype=BF16)


@shapes
@pytest.mark.parametrize("dtype", [torch.bool, F32, BF16])
@pytest.mark.parametrize("axes", ["bk", "bhqk", "qk", "q"])
def test_masks(device, axes, dtype, lengths):
    shape = [size if axis in axes else 1 for axis, size in zip("bhqk", (2, 4, *lengths), strict=True)]
    allowed = torch.rand(shape, device=device) < 0.7
    mask = allowed if dtype == torch.bool else torch.randn(shape).to(device, dtype).masked_fill(~allowed, -torch.inf)
    attend(*operands(device, F16, lengths=lengths), mask=mask if "b" in axes else mask[0, 0], causal="h" in axes)


@shapes
@pytest.mark.parametrize("kinds", ["f16", "fp8 cache"])
@pytest.mark.parametrize("extra", ["window", "softcap", "sinks", "all"])
def test_windows_caps_and_sinks(device, kinds, extra, lengths):
    extras = {"window": 33, "softcap": 1.5, "sinks": torch.tensor([-torch.inf, 0, 3, 200], device=device)}
    extras["mask"] = torch.randn(lengths[1], device=device)
    chosen = extras if extra == "all" else {extra: extras[extra]}
    attend(*operands(device, KINDS[kinds], lengths=lengths), causal=True, scale=0.25, **chosen)


@shapes
@pytest.mark.parametrize("kinds", ["bf16", "fp8 cache", "fp8"])
@pytest.mark.parametrize("causal", [False, True])
def test_keys_past_the_lengths_reach_nothing(device, kinds, causal, lengths):
    q, k, v = operands(device, KINDS[kinds], 4, (2, 1), lengths)
    used = [0, 37, 129, lengths[1]]
    for each in (k, v):
        for part in (each,) if isinstance(each, torch.Tensor) else (each.data, each.scale):
            for entry, length in enumerate(used):
                part[entry, :, length:] = torch.nan
    attend(q, k, v, causal=causal, lengths=torch.tensor(used, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("extra", ["none", "lengths", "window", "all"])
def test_weights_in_fp8_through_many_tiles(extra):
    """There are more items than SMs, of one tile of keys and of several."""
    kinds = ("fp8_row", E5M2_ROW, "fp8_tensor") if extra == "all" else KINDS["fp8 tensors"]
    extras = {"lengths": torch.tensor([0, 90, 129, 900], device="cuda"), "window": 300, "softcap": 1.5}
    extras["mask"] = torch.randn(900, device="cuda")
    chosen = {name: each for name, each in extras.items() if extra in (name, "all")}
    attend(*operands("cuda", kinds, 4, (8, 2), (700, 900), 128), causal=extra != "none", **chosen)


@shapes
def test_a_masked_key_may_be_nan_and_an_allowed_one_shows(device, lengths):
    q, k, v = operands(device, F16, lengths=lengths)
    k[:, 0, 7], q[0, 3, 0, 5] = torch.nan, torch.nan
    mask = torch.ones(2, 1, 1, lengths[1], dtype=torch.bool, device=device)
    mask[0, ..., 7] = False
    out = attend(q, k, v, mask=mask)
    assert out[1, :2].isnan().all() and out[0, 3, 0].isnan().all() and not out[0, :3].isnan().any()


def test_a_row_that_may_attend_to_nothing_is_zero(device):
    q, k, v = operands(device, BF16, 1, (1, 1), (2, 1))
    assert torch.equal(attend(q, k, v, BF16, causal=True), torch.cat([v * 0, v], 2))
    assert not attend(q, k, v, mask=torch.tensor([[True], [False]], device=device))[0, 0, 1].any()
    q, k, v = operands(device, BF16, 1, (1, 1), (300, 20))
    assert not attend(q, k, v, causal=True)[:, :, :280].any()


@shapes
def test_the_least_finite_mask_is_added_like_any_other(device, lengths):
    mask = torch.full((2, 1, 1, lengths[1]), torch.finfo(F32).min, device=device)
    mask[0, ..., -9:] = 0
    attend(*operands(device, F16, lengths=lengths), mask=mask)


@shapes
@pytest.mark.parametrize("kinds", ["fp8", "fp8 tensors", "tensor scales"])
@pytest.mark.parametrize("factor", [-1.0, 0.0, 2.0**-60])
def test_scales_of_any_sign_and_size(device, kinds, factor, lengths):
    q, k, v = operands(device, KINDS[kinds], 1, lengths=lengths)
    k.scale.mul_(factor), v.scale.mul_(factor or 2.0**60)
    attend(q, k, v, causal=True)


@shapes
def test_large_scores_and_a_long_faint_tail(device, lengths):
    q, k, v = operands(device, F16, 1, lengths=lengths)
    attend(q, k, v, scale=30.0), attend(q, k, v, scale=2.0**21)
    one_value = torch.ones((), device=device)
    for scale in (3e5, 3e7):  # the scores lie on both sides of 2^24
        assert fb.attention(q, k, torch.ones_like(v), scale=scale, to=F32).isclose(one_value, rtol=2**-10).all()
    shifted = fb.attention(q, k, torch.ones_like(v), mask=torch.full(lengths[1:], -2e8, device=device), to=F32)
    assert shifted.isclose(one_value, rtol=2**-10).all()
    q, k, v = torch.ones_like(q), torch.zeros_like(k), torch.ones_like(v)
    k[:, :, 0], v[:, :, 0] = 0.53, 0  # every other weight is 2^-24.5 of this one's, and half a place of f16
    attend(q, k, v, scale=1.0)


@shapes
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_of_huge_scores_takes_all_the_weight(device, sign, lengths):
    q, k, v = operands(device, F16, 1, lengths=lengths)
    q, k = q.abs() * sign, k.abs()
    k[:, :, 5] = k[:, :, -7] = 20 if sign > 0 else 0.01
    expected = ((v[:, :, 5].float() + v[:, :, -7]) / 2).repeat_interleave(2, 1)[:, :, None].expand(q.shape)
    for scale in (2.0**26 / float(q.float().abs().sum(-1).min() * k[0, 0, 5, 0]), 3e12, 1.5e19):  # from 2^26 on
        torch.testing.assert_close(fb.attention(q, k, v, scale=scale, to=F32), expected, rtol=2**-20, atol=2**-20)
    # Below 2^24 the largest weight need be no power of two, so it is rounded to f16 as any other is.
    torch.testing.assert_close(fb.attention(q, k, v, scale=1e7, to=F32), expected, rtol=2**-11 + 2**-20, atol=2**-20)


@shapes
@pytest.mark.parametrize("kinds", ["bf16", "fp8 cache"])
def test_queries_padded_on_the_right_and_the_log_sum_exp(device, kinds, lengths):
    q, k, v = operands(device, KINDS[kinds], 3, lengths=lengths)
    asked, used = [lengths[0], 0, lengths[0] // 3 + 1], [lengths[1], 9, lengths[0] // 3 + 1]
    q[1], q[2, :, asked[2] :] = torch.nan, torch.nan
    counts = {"query_lengths": torch.tensor(asked, device=device), "lengths": torch.tensor(used, device=device)}
    sinks = {"sinks": torch.randn(4, device=device)} if kinds == "bf16" else {}
    out = attend(q, k, v, causal=True, return_lse=True, **counts, **sinks)
    assert not out[1].any() and not out[2, :, asked[2] :].any()
    assert_attention(out[2:, :, : asked[2]], *[each[2:, :, : asked[2]] for each in (q, k, v)], causal=True, **sinks)


@shapes
@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "by token", "expanded"])
def test_layouts(device, layout, lengths):
    def laid(x):
        if layout == "expanded":
            return x[:1].expand(x.shape) if isinstance(x, torch.Tensor) else x
        return in_layout(x, layout, layout) if layout in LAYOUTS else x

    q, k, v = map(laid, operands(device, (BF16, BF16, "fp8_row"), lengths=lengths))
    if layout == "by token":
        q, k = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k))
    out = relaid(poisoned(*q.shape, device=device), layout if layout in LAYOUTS else "contiguous")
    assert_attention(fb.attention(q, k, v, out=out), q, k, v)


def test_results_take_their_dtype_and_lie_token_by_token(device):
    q, k, v = operands(device, F16)
    result = fb.attention(q, k, v)
    assert result.dtype == F16 and result.transpose(1, 2).is_contiguous()
    assert_attention(result, q, k, v)
    assert fb.attention(fb.quantize(q, "fp8_row"), k, v).dtype == BF16


@pytest.mark.parametrize("to", ["fp8_row", "nvfp4", fb.Calibrated("fp8_tensor", scale=0.01)], ids=str)
def test_a_quantized_result(device, to):
    q, k, v = operands(device, BF16)
    assert_same_bits(fb.attention(q, k, v, to=to), fb.quantize(fb.attention(q, k, v, to=F32).contiguous(), to))


@pytest.mark.parametrize(("batch", "lengths"), [(0, (3, 5)), (2, (0, 5)), (2, (3, 0))])
def test_nothing_to_attend_with_or_to(device, batch, lengths):
    q, k, v = operands(device, KINDS["fp8 cache"], batch, lengths=lengths)
    sinks = torch.randn(4, device=device)
    out, lse = fb.attention(q, k, v, sinks=sinks, return_lse=True, out=poisoned(*q.shape, device=device))
    assert out.shape == q.shape and not out.any() and torch.equal(lse, sinks[:, None].expand(q.shape[:3]))


def test_a_query_has_the_same_bits_in_any_batch(device):
    q, k, v = operands(device, KINDS["fp8 cache"], lengths=(70, 200))
    with fb.options(batch_invariant=True):
        whole = attend(q, k, v, causal=True)
        alone = attend(q[1:, :, 40:41], k[1:, :, :171], v[1:, :, :171], causal=True)
    assert_same_bits(alone, whole[1:, :, 40:41])


def test_random_problems(device):
    for _ in range(4 if device.type == "cpu" else 24):
        heads, queries, keys = random.choice([(1, 1), (6, 2)]), random.randint(1, 300), random.randint(1, 700)
        queries = random.choice([queries, queries % 4 + 1])
        q, k, v = operands(device, F16, 2, heads, (queries, keys))
        used = torch.randint(keys // 2, keys + 1, (2,), device=device)
        attend(q, k, v, causal=True, lengths=used, window=random.randint(1, keys))


def test_many_heads_and_far_offsets(real_device):
    attend(*operands(real_device, F16, 256, (256, 256), (1, 3), 16))
    q, k, v = operands(real_device, F16, 1, (1, 1), (130, 3))
    far = torch.empty((2 << 30) + 32, dtype=F16, device=real_device).as_strided(k.shape, (0, 0, 1 << 30, 1)).copy_(k)
    attend(q, far, v), attend(q[:, :, :1], far, v)


def test_memory_grows_linearly(real_device):
    def workspace(length):
        x = torch.empty(1, 2, length, 64, dtype=BF16, device=real_device)
        return fb.explain(fb.attention, x, x, x, causal=True).workspace

    assert workspace(1 << 16) <= 16 << 20


def test_torch_compile(real_device):
    def call(q, k, v, used, window):
        return fb.attention(q, fb.quantize(k, "fp8_row"), v, causal=True, lengths=used, window=window).transpose(1, 2)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, window in (((3, 20), 9), ((7, 41), 5)):
        arguments = (*operands(real_device, BF16, lengths=lengths), torch.tensor([11, 20], device=real_device), window)
        assert_same_bits(compiled(*arguments), call(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(1, 4000), (200, 1000)])
def test_two_graphs_replay_at_once_with_new_lengths(lengths):
    calls = []
    for _ in range(2):
        q, k, v = operands("cuda", KINDS["fp8 cache"], lengths=lengths, size=128)
        used, graph = torch.tensor([1, 1], device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = fb.attention(q, k, v, causal=True, lengths=used)
        calls.append((q, k, v, used, graph, out, torch.cuda.Stream()))
    for _ in range(5):
        for *_, used, graph, _, stream in calls:
            with torch.cuda.stream(stream):
                used.random_(0, lengths[1] + 1)
                graph.replay()
        torch.cuda.synchronize()
        for q, k, v, used, _, out, _ in calls:
            assert_same_bits(out, attend(q, k, v, BF16, causal=True, lengths=used))
        torch.cuda.synchronize()


def _bad_calls():
    q, k, v = operands("cpu", BF16)
    wide = torch.empty(1, 1, 1, 577)
    return [
        ((q[0], k, v), {}, r"q has shape \(4, 5, 32\); it must be \[batch"),
        ((q, k[:1], v), {}, r"k has shape \(1, 2, 70, 32\)"),
        ((q, k, v[:, :, 1:]), {}, r"v has shape \(2, 2, 69, 32\)"),
        ((q[:, :3], k, v), {}, "q has 3 heads; it must have a multiple of the 2"),
        ((wide, wide, wide), {}, "heads of size 577"),
        ((q, k.half(), v), {}, "k has dtype torch.float16; it must have torch.bfloat16, like q"),
        ((q, k.double(), v), {}, "the dtype of k"),
        ((q, fb.fuse(torch.abs, k), v), {}, "k is a Fused; it must be a tensor or a QTensor"),
        ((q, fb.quantize(k, "mxfp4"), v), {}, "k is mxfp4; it must be FP8 or int8"),
        ((q, k, fb.quantize(v, fb.Format("e4m3", (1, 16)))), {}, "one scale must cover all 32"),
        ((q, k, v), {"mask": torch.ones(5, 69)}, r"mask has shape \(5, 69\); it must broadcast to \(2, 4, 5, 70\)"),
        ((q, k, v), {"mask": torch.ones(70, dtype=torch.int64)}, "mask has dtype torch.int64; it must be bool"),
        ((q, k, v), {"window": 4}, "come with causal=True"),
        ((q, k, v), {"window": 0, "causal": True}, "window is 0"),
        ((q, k, v), {"causal": 1}, "causal is 1"),
        ((q, k, v), {"scale": -1.0}, "scale is -1.0"),
        ((q, k, v), {"softcap": 0}, "softcap is 0"),
        ((q, k, v), {"lengths": torch.ones(2)}, "lengths has dtype"),
        ((q, k, v), {"query_lengths": torch.ones(3).int()}, r"query_lengths has shape \(3,\)"),
        ((q, k, v), {"sinks": torch.ones(2)}, r"sinks has shape \(2,\)"),
        ((q, k, v), {"out": q}, "overlap"),
    ]


def test_bad_arguments_are_named():
    for arguments, options, message in _bad_calls():
        with pytest.raises((ValueError, TypeError), match=message):
            fb.attention(*arguments, **options)
