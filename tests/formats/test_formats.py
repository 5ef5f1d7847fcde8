"""Every format and arithmetic, through the public calls, against the reference bit for bit."""

import dataclasses
import pickle
import random

import pytest
import torch
from format_cases import SPECIALS, assert_identical, assert_identical_values, awkward, every_format
from tensors import FLOATS, LAYOUTS, relaid, varied

import fewbits as fb
from fewbits import _reference
from fewbits._formats import ARITHMETICS, ELEMENTS, PRESETS, as_format, canonical, integer_range, scale_shape

F = fb.Format
ENGINE = {"arithmetic": "transformer_engine"}
# Between them: every element, scale type, arithmetic and branch of the rules. True asks for given parameters.
COVERING = [
    *[(PRESETS[name], False) for name in ("mxfp8", "mxfp4", "nvfp4", "int8_row", "int4_1x128")],
    (F("e5m2", (1, 16), scale="pow2", amax_floor=1e-4), False),
    (F("e2m1", (1, 32), scale="e8m0", scale_rounding="down"), True),
    (F("e2m1", (1, 16)), False),
    (F("e2m1", (1, 16), scale="e4m3", divide_global=True), False),
    (F("e2m1", (16, 16), scale="e4m3", **ENGINE), False),
    (F("e4m3", (1, -1), **ENGINE), False),
    (F("e5m2", (1, 128), scale="pow2", **ENGINE), False),
    (F("e4m3", (1, 32), scale="e8m0", **ENGINE), False),
    (F("uint4", (1, 32), zero_point=True), False),
    (F("uint8", (-1, 1), zero_point="midpoint", range=(1, 255)), False),
    (F("bits16", None, zero_point=True), True),
    (F("int32", (1, -1), zero_point=True), False),
    (F("uint16", (1, -1), scale="f64", zero_point=True, arithmetic="executorch"), True),
    (F("int32", None, zero_point=True, arithmetic="executorch"), True),
    (F("int8", (1, -1), scale="f64", zero_point=True, arithmetic="executorch_token"), False),
    (F("int8", (1, 16), zero_point=True, range=(-8, 7), arithmetic="executorch_token"), True),
    (F("uint8", (1, -1), scale="f64", zero_point=True, arithmetic="executorch_portable"), False),
    (F("int16", None, zero_point=True, arithmetic="cadence"), True),
    (F("int8", None, zero_point=True, arithmetic="hifi"), True),
    (F("nf4", (1, 64)), False),
    (F("uint4", (1, 32), scale="f16", zero_point=True), False),
    (F("int4", (1, 32), scale="bf16", zero_point=True), True),
]


@pytest.fixture
def rules():
    """The reference backend runs the programs that the kernels do, with nothing to compile."""
    with fb.options(backend="reference"):
        yield


def check(x, format, device="cpu", **given):
    moved = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in given.items()}
    q, expected = fb.quantize(x.to(device), format, **moved), _reference.quantize(x, format, **given)
    label = f"{tuple(x.shape)} {x.dtype} given {[getattr(value, 'dtype', value) for value in given.values()]}"
    assert_identical(q, expected, label)
    assert_identical_values(fb.dequantize(q), _reference.dequantize(expected), f"{format} {label}")
    return q


def tensors_for(format, shape, dtype=torch.float32):
    grid = scale_shape(format, shape)
    given = {"scale": (2 ** (8 * torch.rand(grid, dtype=torch.float64) - 6)).to(dtype)}
    if format.zero_point:
        low, high = integer_range(format)
        given["zero_point"] = torch.randint(low, high + 1, grid)
    if format.scale == "e4m3":
        given["global_scale"] = torch.tensor(0.3, dtype=dtype)
    return given


def numbers_for(format):
    given = {"scale": 0.5 if format.scale not in ("f32", "f64") else random.Random(str(format)).uniform(0.01, 1)}
    if format.zero_point is True:
        given["zero_point"] = integer_range(format)[0] + 3
    if format.scale == "e4m3":
        given["global_scale"] = 0.3
    return given


def codes(q):
    return _reference.from_codes(q.data.cpu(), q.format.element, q.shape[-1]).tolist()


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
def test_every_combination_of_fields_matches_the_reference(rules, arithmetic):
    x, choose = awkward(), random.Random(0).choice
    for format in every_format(arithmetic):
        format = dataclasses.replace(format, block=choose([(1, 16), (1, 16), (1, -1), None]))
        check(x if format.block else x[choose([slice(None), slice(6, 12), slice(6, 8)])], format)
        dtype = choose([torch.float32, torch.float64, None])
        check(x, format, **(tensors_for(format, x.shape, dtype) if dtype else numbers_for(format)))


@pytest.mark.parametrize(("format", "given"), COVERING, ids=[str(format) for format, _ in COVERING])
def test_backends_match_the_reference(device, format, given):
    x = awkward(75)
    dtype = torch.float64 if format.scale == "f64" else torch.float32
    check(x, format, device, **(tensors_for(format, x.shape, dtype) if given else {}))


@pytest.mark.parametrize("scale", ["f16", "bf16"])
def test_a_16_bit_scale_is_the_least_that_clips_nothing(rules, scale):
    x = torch.randn(60, 32) * 2.0 ** torch.arange(-40, 20)[:, None]
    q, wide = check(x, F("int4", (1, 32), scale=scale)), fb.quantize(x, "int4[1,32]").scale
    below, held = q.scale.nextafter(torch.zeros_like(q.scale)), wide[:, 0] <= torch.finfo(q.scale.dtype).max
    assert (below < wide).all() and (wide <= q.scale).all() and held.all() == (scale == "bf16")
    values = fb.dequantize(q)
    assert values[~held].isnan().all()
    # Half a step, and the roundings of the reciprocal and of its product with at most 7 steps.
    assert ((values - x).abs() <= q.scale.float() * (0.5 + 7 * 2.0**-23))[held].all()


def test_a_given_16_bit_scale_never_becomes_zero_or_clips_unseen(rules):
    format, x = F("int8", (1, -1), scale="f16"), torch.tensor([[2.0**-24], [-1.0], [1e6]]).repeat(1, 2)
    q = check(x, format, scale=torch.tensor([1e-12, -0.1, 65505]))
    assert q.scale.flatten().tolist() == [2.0**-24, -0.10003662109375, torch.inf]
    assert fb.dequantize(q)[0, 0] == 2.0**-24 and fb.dequantize(q)[2].isnan().all()
    for number in (0.1, 2.0**-25, 3 * 2.0**-25, 65536.0, 0.0):
        with pytest.raises(ValueError, match="f16 holds exactly"):
            fb.Calibrated(format, scale=number)
    assert [fb.quantize(x, format, scale=each).scale[0].item() for each in (2.0**-24, 65504)] == [2.0**-24, 65504]


@pytest.mark.parametrize("scale", [0.5, torch.tensor(0.5)], ids=["number", "tensor"])
def test_a_given_zero_point_that_a_byte_cannot_hold_does_not_wrap(rules, scale):
    zero = torch.tensor([3, 16, -128, 128, 259, 2**32 + 3])
    q = check(torch.zeros(6, 2), F("uint4", (1, 2), zero_point=True), scale=scale, zero_point=zero)
    assert q.zero_point.dtype == torch.int8
    assert fb.dequantize(q)[:3, 0].tolist() == [0, -0.5, 64] and fb.dequantize(q)[3:].isnan().all()


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_strides_and_special_values(rules, seed):
    rng = random.Random(seed)
    formats = [[*every_format(arithmetic)] for arithmetic in ARITHMETICS]
    for _ in range(60):
        shape = [rng.choice([0, 1, 1, 2, 3, 5, 16, 17, 33, 40]) for _ in range(rng.randint(1, 3))]
        block = [rng.choice([1, 2, 3, 16, -1]) for _ in range(rng.randrange(len(shape)))] + [rng.choice([1, 2, 16, -1])]
        format = dataclasses.replace(rng.choice(rng.choice(formats)), block=rng.choice([None, *[tuple(block)] * 5]))
        x = varied(*shape, device="cpu")
        for _ in range(rng.choice([0, 3]) if x.numel() else 0):
            x.view(-1)[rng.randrange(x.numel())] = rng.choice(SPECIALS)
        given = rng.choice([{}, {}, numbers_for(format), tensors_for(format, shape, rng.choice(FLOATS))])
        check(relaid(x.to(rng.choice(FLOATS)), rng.choice(LAYOUTS)), format, **given)


@pytest.mark.parametrize("format", ["nvfp4", "uint4[2,-1]:zero_point=True", "uint16[-1,1]:zero_point=True"])
def test_backends_take_odd_shapes_and_strides(device, format):
    for shape, layout in [((3, 1), "stepped"), ((2, 5, 33), "transposed"), ((17, 47), "misaligned")]:
        x = varied(*shape, device="cpu", dtype=torch.bfloat16)
        assert_identical(fb.quantize(relaid(x.to(device), layout), format), _reference.quantize(x, format), layout)


@pytest.mark.parametrize("shape", [(0, 128), (3, 0)])
def test_tensors_without_elements(rules, shape):
    for format, _ in COVERING:
        check(torch.empty(shape), format)


@pytest.mark.parametrize("format", [format for format, _ in COVERING], ids=str)
def test_its_own_parameters_reproduce_a_result(rules, format):
    x = varied(9, 75, device="cpu")
    q = fb.quantize(x, format)
    given = fb.Calibrated(format, scale=q.scale, zero_point=q.zero_point, global_scale=q.global_scale)
    assert_identical(fb.quantize(x, given), q)


# ExecuTorch adds the zero point in float32, which near the ends of int32 loses the low bits.
@pytest.mark.parametrize(
    "format", [f for f, _ in COVERING if (f.element, f.arithmetic) != ("int32", "executorch")], ids=str
)
def test_the_error_is_within_half_a_step(rules, format):
    x, element = varied(9, 75, device="cpu"), ELEMENTS[format.element]
    if element.is_integer:
        low, high = integer_range(format)
        share = 1 / (high - low - 1) + 2**-21  # a block spans at most twice its amax; float32 rounds a few times
    elif element.table:
        share = torch.tensor(element.table).diff().max() / 2 + 2**-21
    else:
        share = 2.0 ** -(element.mantissa_bits + 1)  # also all that a scale rounded down can clip, for e2m1
    bound = share * _reference.spread(_reference.block_amax(x, format), format, x.shape)
    assert ((fb.dequantize(fb.quantize(x, format)) - x).abs() <= bound).all()


def test_requantizing_is_dequantizing_and_then_quantizing(rules):
    x, formats = awkward(), [format for format, _ in COVERING]
    for source, target in zip(formats, formats[7:] + formats[:7], strict=True):
        q = _reference.quantize(x, source)
        assert_identical(fb.quantize(q, target), _reference.quantize(_reference.dequantize(q), target), str(source))


@pytest.mark.parametrize("arithmetic", ["fewbits", "transformer_engine"])
def test_each_expert_may_have_its_own_global_scale(rules, arithmetic):
    format, x = F("e2m1", (1, 16), scale="e4m3", arithmetic=arithmetic), varied(3, 4, 40, device="cpu")
    outer = torch.tensor([0.01, 0.5, 7.0])
    q = check(x, format, global_scale=outer.view(3, 1, 1))
    for expert in range(3):
        alone = fb.quantize(x[expert], format, global_scale=outer[expert])
        assert torch.equal(fb.dequantize(q[expert]), fb.dequantize(alone))


@pytest.mark.parametrize("format", ["mxfp8", "e4m3[1,32]:scale=pow2", "nvfp4", "int8_row", "fp8_row"])
def test_odd_scales_in_a_tensor_are_stored_with_the_same_bits(rules, format):
    format, scale = as_format(format), torch.tensor([*SPECIALS, -1.5, 2.0**-127, 1e-3, 500.0])[:, None]
    outer = {"global_scale": 1.0} if format.scale == "e4m3" else {}
    check(torch.randn(len(scale), 16), format, scale=scale, **outer)


def test_given_tensors_broadcast_against_the_grid(rules):
    x, format = varied(2, 3, 32, device="cpu"), F("int8", (16,), zero_point=True)
    scale, zero = torch.rand(3, 1) + 0.1, torch.tensor([5], dtype=torch.int8)
    full = fb.quantize(x, format, scale=scale.expand(2, 3, 2), zero_point=zero.expand(2, 3, 2))
    assert_identical(check(x, format, scale=scale, zero_point=zero), full)


def test_a_calibrated_format_survives_saving(rules, tmp_path):
    x, format = varied(3, 32, device="cpu"), F("uint8", (-1,), zero_point=True)
    given = fb.Calibrated(format, scale=torch.rand(3), zero_point=7)
    torch.save(given, tmp_path / "given.pt")
    assert_identical(fb.quantize(x, torch.load(tmp_path / "given.pt")), fb.quantize(x, given))


def test_the_canonical_text_names_exactly_one_format():
    formats = [format for arithmetic in ARITHMETICS for format in every_format(arithmetic)]
    fields = {canonical(format): dataclasses.astuple(format) for format in formats}
    assert len(fields) == len({dataclasses.astuple(format) for format in formats})
    for format in formats:
        text = canonical(format)
        assert not set(text) & set(" |")
        assert dataclasses.astuple(as_format(text)) == fields[text]
        assert pickle.loads(pickle.dumps(format)) == format
    assert as_format("e4m3[1,128]") == PRESETS["fp8_1x128"]
    assert F("int8", (-1,), range=(-128, 127)) == PRESETS["int8_row"]


@pytest.mark.parametrize("format", [*PRESETS.values(), *[format for format, _ in COVERING[5:]]], ids=str)
def test_zero_blocks_decode_to_zero(rules, format):
    x = torch.zeros(256, 256)
    assert torch.equal(fb.dequantize(fb.quantize(x, format)), x)
    x[3, 5] = 1
    q = fb.quantize(x, format)
    assert q.scale.float().isfinite().all()
    assert torch.equal(fb.dequantize(q) != 0, x != 0)
    assert_identical(fb.quantize(fb.fuse(torch.relu, x), format), q)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4", "int4[1,32]", "uint16[1,32]:zero_point=True"])
def test_a_value_that_is_not_finite_spoils_its_block_alone(rules, format, special):
    x, size = torch.ones(1, 64), as_format(format).block[-1]
    clean = fb.dequantize(fb.quantize(x, format))
    x[0, 7] = special
    values = fb.dequantize(fb.quantize(x, format))
    assert values[0, :size].isnan().all() and torch.equal(values[0, size:], clean[0, size:])


def test_the_end_codes_of_e8m0(device):
    data = torch.full((2, 32), 256.0).to(torch.float8_e4m3fn)
    scale = torch.tensor([0, 255], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    values = fb.dequantize(fb.QTensor(data, scale, "mxfp8").to(device))
    assert (values[0] == 2.0**-119).all() and values[1].isnan().all()


def test_integer_ties_go_to_even(rules):
    assert codes(fb.quantize(torch.tensor([0.25, 0.75, 1.25, 1.75]), "int8_row", scale=0.5)) == [0, 2, 2, 4]


@pytest.mark.parametrize(
    ("arithmetic", "expected"),
    [
        *[(name, [1, 3, 3, -1, -1]) for name in ("fewbits", "executorch", "executorch_portable", "cadence")],
        ("executorch_token", [2, 2, 4, 0, -2]),
        ("hifi", [2, 3, 4, -1, -2]),
    ],
)
@pytest.mark.parametrize("element", ["int8", "int32"])
def test_where_the_zero_point_joins_and_how_ties_break(rules, element, arithmetic, expected):
    x, format = torch.tensor([0.5, 1.5, 2.5, -1.5, -2.5]), F(element, None, zero_point=True, arithmetic=arithmetic)
    assert codes(fb.quantize(x, format, scale=1.0, zero_point=1)) == expected


@pytest.mark.parametrize(("element", "expected"), [("int8", [-4, -7, -128]), ("int16", [-5, -7, -205])])
def test_hifi_adds_the_zero_point_last_in_int8_alone(rules, element, expected):
    x, format = torch.tensor([0.5, -1.5, -200]), F(element, None, zero_point=True, arithmetic="hifi")
    assert codes(fb.quantize(x, format, scale=1.0, zero_point=-5)) == expected


def test_hifi_rounds_down_just_below_a_half(rules):
    x = torch.tensor([0.5, 0.5 - 2.0**-25, -0.5 + 2.0**-25, 2.0**23 + 1])
    assert codes(fb.quantize(x, F("int32", None, arithmetic="hifi"), scale=1.0)) == [1, 0, 0, 2**23 + 1]


def test_the_portable_kernels_round_the_scale_before_its_reciprocal(rules):
    scale = 0.03
    x = ((torch.arange(30000, dtype=torch.float64) + 0.5) * scale).float()
    inverses = {"cadence": torch.tensor(1 / scale), "executorch_portable": torch.tensor(1.0) / torch.tensor(scale)}
    results = [fb.quantize(x, F("int16", None, arithmetic=name), scale=scale).data for name in inverses]
    assert not torch.equal(*results)
    for result, inverse in zip(results, inverses.values(), strict=True):
        assert torch.equal(result, (x * inverse).round().short())


def test_the_cpp_kernels_choose_parameters_for_tiny_ranges(rules):
    format = F("uint8", (1, -1), scale="f64", zero_point=True, arithmetic="executorch_portable")
    q = fb.quantize(torch.tensor([[0.0, 0.0], [0.0, 1e-3], [-1e-3, 0.0], [-1e-3, 3e-3], [-1.0, 3.0]]), format)
    assert q.scale.flatten().tolist() == [0.1, *[torch.tensor(6.1e-5).item()] * 3, 4 / 255]
    assert q.zero_point.flatten().tolist() == [0, 0, 255, 64, 64]


def test_transformer_engine_skips_nan_and_gives_empty_or_infinite_blocks_a_scale_of_one(rules):
    x = torch.tensor([[torch.nan, 7.0], [0.0, 0.0], [torch.inf, 3.0], [5.0, 1.0]])
    q = fb.quantize(x, F("e4m3", (1, -1), scale="pow2", **ENGINE))
    assert q.scale.flatten().tolist() == [1 / 64, 1, 1, 1 / 64]
    assert_identical_values(fb.dequantize(q), x.clamp(max=448))
    q = fb.quantize(x, F("e4m3", (1, 32), scale="e8m0", **ENGINE))
    assert q.scale.view(torch.uint8).flatten().tolist() == [121, 0, 254, 121]


def test_zero_points_are_subtracted_in_a_wider_type(rules):
    for element, code, zero, value in [("int8", 127, -128, 255), ("uint16", 0, 8, -8), ("int32", 2**31 - 1, -1, 2**31)]:
        data, zero_point = (torch.tensor([number]).to(ELEMENTS[element].dtype) for number in (code, zero))
        q = fb.QTensor(data, torch.ones(()), F(element, None, zero_point=True), zero_point=zero_point)
        assert fb.dequantize(q).item() == value


@pytest.mark.parametrize("arithmetic", [name for name, kinds in ARITHMETICS.items() if "integer" in kinds])
def test_integers_saturate_and_nan_becomes_the_zero_point(rules, arithmetic):
    x = torch.tensor([2.0**32, torch.inf, -(2.0**32), -torch.inf, torch.nan])
    for element in [element for element in ELEMENTS.values() if element.is_integer]:
        q = fb.quantize(x, F(element.name, None, zero_point=True, arithmetic=arithmetic), scale=0.5, zero_point=3)
        assert codes(q) == [element.max, element.max, element.min, element.min, 3]


def test_four_bit_data_has_the_even_element_in_the_low_nibble(rules):
    q = fb.quantize(torch.tensor([1.0, -2.0, 3.0]), F("int4", None), scale=1.0)
    assert q.shape == (3,) and q.data.tolist() == [0xE1, 0x03]
    assert fb.quantize(torch.tensor([0.5, -6.0, torch.nan]), F("e2m1", None), scale=1.0).data.tolist() == [0xF1, 0]
