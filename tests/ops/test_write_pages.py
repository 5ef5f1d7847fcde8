"""`write_pages` gives the bits of `quantize`, and touches nothing else."""

import pytest
import torch
from tensors import INTEGERS, assert_same_bits, varied
from torch.utils._pytree import tree_leaves, tree_map

import fewbits as fb

BF16, F16 = torch.bfloat16, torch.float16
BY_HEAD = fb.Format("e4m3", (-1, 1, -1, -1))
KINDS = [F16, "fp8_tensor", "fp8_row", "int8_row", BY_HEAD, fb.Format("e5m2", (1, -1), scale="e8m0")]
SLOTS = [7, -1, 0, 19, 8]


def pages_of(kind, device, size=24):
    """Four pages of five tokens and three heads, token by token, which already hold something."""
    values = varied(4, 5, 3, size, device=device).transpose(1, 2)
    with fb.options(backend="reference"):
        return values.to(kind) if isinstance(kind, torch.dtype) else fb.quantize(values, kind)


def written(pages, new, slots):
    """By the reference."""
    pages, real = tree_map(torch.clone, pages), slots >= 0
    with fb.options(backend="reference"):
        if isinstance(pages, torch.Tensor):
            parts = [fb.dequantize(new, pages.dtype) if not isinstance(new, torch.Tensor) else new.to(pages.dtype)]
        elif pages.scale.numel() > 3:
            parts = tree_leaves(fb.quantize(new, pages.format))
        else:
            format = fb.Format(pages.format.element, (-1, 1, -1))
            parts = [fb.quantize(new, format, scale=pages.scale.flatten().expand(3).reshape(1, 3, 1)).data]
    for target, part in zip(tree_leaves(pages), parts, strict=False):
        bits = INTEGERS[part.itemsize]
        target.view(bits)[slots[real] // 5, :, slots[real] % 5] = part.view(bits)[real]
    return pages


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_kind_of_pages(device, kind):
    pages, slots = [pages_of(kind, device, size) for size in (24, 64)], torch.tensor(SLOTS, device=device)
    new = varied(5, 3, 100, device=device, dtype=BF16)[..., :88].split([24, 64], 2)
    expected = [written(*each, slots) for each in zip(pages, new, strict=True)]
    assert fb.write_pages(*new, *pages, slots) is None
    for each in zip(pages, expected, strict=True):
        assert_same_bits(*each)


def test_keys_and_values_side_by_side_with_their_scales(device):
    """As vLLM keeps them, in rows of 2 x 132 bytes."""
    memory, slots = (
        torch.zeros(4, 3, 5, 264, dtype=torch.uint8, device=device),
        torch.tensor(SLOTS, device=device).int(),
    )
    pages = [
        fb.QTensor(x[..., :128].view(torch.float8_e4m3fn), x[..., 128:].view(torch.float32), "fp8_row")
        for x in memory.chunk(2, 3)
    ]
    new = varied(2, 5, 3, 128, device=device)
    expected = [written(*each, slots) for each in zip(pages, new, strict=True)]
    fb.write_pages(*new, *pages, slots)
    for each in zip(pages, expected, strict=True):
        assert_same_bits(*each)


@pytest.mark.parametrize("format", ["fp8_tensor", BY_HEAD, fb.Format("e4m3", None, scale="e8m0")], ids=str)
def test_empty_pages_have_a_scale_of_one(real_device, format):
    pages, new = fb.QTensor.empty((1, 3, 5, 24), format, device=real_device), torch.randn(5, 3, 24, device=real_device)
    fb.write_pages(new, None, pages, None, torch.arange(5, device=real_device))
    assert torch.equal(fb.dequantize(pages)[0].transpose(0, 1), new.to(torch.float8_e4m3fn).float())


def test_latent_pages_from_a_fuse(device):
    pages, slots = pages_of("fp8_row", device, 576), torch.tensor(SLOTS, device=device)
    new = fb.fuse(lambda k, mean: k - mean, varied(5, 3, 576, device=device), varied(3, 576, device=device))
    expected = written(pages, new, slots)
    fb.write_pages(new, None, pages, None, slots)
    assert_same_bits(pages, expected)


def test_no_tokens_or_slots_that_do_not_exist_write_nothing(device, request):
    pages, new = pages_of("fp8_row", device), varied(3, 3, 24, device=device)
    expected, slots = tree_map(torch.clone, pages), torch.tensor([20, -2, 1 << 40], device=device)
    fb.write_pages(new[:0], None, pages, None, slots[:0])
    if request.node.callspec.params["device"] == "cpu":
        with pytest.raises(ValueError, match=r"slots\[1\] is 20; it must be from 0 to 19, or -1"):
            fb.write_pages(new, None, pages, None, slots.new_tensor([0, 20, 1]))
    else:
        fb.write_pages(new, None, pages, None, slots)
    assert_same_bits(pages, expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_torch_compile_knows_what_it_writes(backend):
    device = "cuda" if backend == "inductor" else "cpu"

    def step(new, memory, scales, slots):
        before = scales.sum()
        pages = [fb.QTensor(data, scale, "fp8_row") for data, scale in zip(memory.chunk(2, 3), scales, strict=True)]
        fb.write_pages(new, -2 * new, *pages, slots)
        return before, scales.sum()

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for count in (5, 3):
        new, slots = varied(count, 3, 24, device=device), torch.tensor(SLOTS[:count], device=device)
        states = [
            (torch.zeros(4, 3, 5, 48, device=device).to(torch.float8_e4m3fn), torch.zeros(2, 4, 3, 5, 1, device=device))
            for _ in range(2)
        ]
        (before, after), _ = compiled(new, *states[0], slots), step(new, *states[1], slots)
        assert before == 0 < after
        for each in zip(*states, strict=True):
            assert_same_bits(*each)


def test_autograd_sees_that_pages_were_written():
    pages, gain = pages_of(F16, "cpu"), torch.ones((), requires_grad=True)
    loss = (pages * gain).sum()
    fb.write_pages(varied(5, 3, 24, device="cpu"), None, pages, None, torch.tensor(SLOTS))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_bad_arguments_are_named():
    new, pages, other, slots = (
        varied(5, 3, 24, device="cpu"),
        pages_of(F16, "cpu"),
        pages_of(F16, "cpu"),
        torch.tensor(SLOTS),
    )
    rows = pages_of("fp8_row", "cpu")
    sharing = fb.QTensor(rows.data.clone(), rows.scale, "fp8_row")
    for arguments, message in [
        ((new[0], new, pages, other, slots), r"k has shape \(3, 24\); it must be \[tokens, heads, size\]"),
        ((new, new[:, :2], pages, other, slots), r"v has shape \(5, 2, 24\)"),
        ((new, new, pages, other[:3], slots), r"v_pages has shape \(3, 3, 5, 24\)"),
        ((new, new, pages, None, slots), "only one of v and v_pages is None"),
        ((new, new[..., :8], pages, pages[..., :8], slots), "for MLA, v and v_pages must be None"),
        ((new, new, rows, sharing, slots), "v_pages.scale starts where k_pages.scale does"),
        ((new, new, pages, other, slots[:4]), r"slots has shape \(4,\)"),
        ((new, new, pages, other, slots.float()), "slots has dtype torch.float32"),
        ((new.to("meta"), new, pages, other, slots), "k is on meta"),
        ((new.double(), new, pages, other, slots), "the dtype of k"),
        ((new, new, pages[:1].expand(pages.shape), other, slots), "k_pages has strides .* overlaps itself"),
        ((new, new, pages, pages_of("mxfp4", "cpu"), slots), "v_pages is mxfp4; it must be FP8 or int8"),
        ((new, new, pages, pages_of(fb.Format("e4m3", (-1, -1)), "cpu"), slots), "a scale must cover one token"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fb.write_pages(*arguments)
