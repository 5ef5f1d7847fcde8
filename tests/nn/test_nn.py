"""Recipes and the quantized layer."""

import copy
import dataclasses
import io
import pickle

import pytest
import safetensors.torch
import torch
from layer_cases import AFFINE, RECIPES, assert_layer, mlp, searched
from tensors import assert_same_bits
from torch import nn

import fewbits as fb

# Between them they have every part: E8M0 scales, a global scale, zero points, and 4-bit rows of odd length.
EVERY_PART = ["fp8", "fp8_tensor", "mxfp4", "nvfp4", AFFINE]


def inner_of(recipe):
    return 144 if str(recipe).startswith("fp8") else 145


# Recipes


def test_a_recipe_is_a_frozen_value():
    recipe = fb.Recipe("fp8_row", "fp8_1x128", skip=["a", "b"])
    assert recipe == fb.Recipe(fb.Format("e4m3", (1, -1)), fb.Format("e4m3", (1, 128)), skip=("a", "b"))
    assert len({recipe, pickle.loads(pickle.dumps(recipe))}) == 1
    assert dataclasses.replace(recipe, skip="head").skip == ("head",)
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.activation = None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fb.Recipe("fp9"), ValueError, "weight is 'fp9'"),
        (lambda: fb.Recipe("fp8_row", torch.float16), TypeError, "activation is a dtype"),
        (lambda: fb.Recipe("fp8_row", skip=[nn.Linear]), TypeError, "skip is"),
        (lambda: fb.Recipe(fb.Format("e4m3", (1, 24))), ValueError, "blocks of 24 along K"),
        (lambda: fb.Recipe(fb.Format("int16", (1, -1))), ValueError, "8 bits or fewer"),
        (lambda: fb.Recipe(fb.Format("int8", (1, 48)), "mxfp8"), ValueError, "mxfp8 and weight is int8.*do not nest"),
        (lambda: fb.Recipe(fb.Format("int8", (2, 1, 32))), ValueError, "must lie within a matrix"),
        (lambda: fb.Recipe("fp8_row", fb.Format("e4m3", (128, 1))), ValueError, "blocks of 1 along K"),
        (lambda: fb.convert(mlp(), "fp8_1x128"), ValueError, "must be one of fp8, fp8_row"),
        (lambda: fb.convert(mlp(), fb.Format("e4m3", None)), TypeError, "must be a Recipe"),
        (lambda: fb.convert(mlp().state_dict()), TypeError, "must be a torch.nn.Module"),
        (lambda: fb.nn.Linear(torch.ones(4, 32)), TypeError, "use Linear.from_float"),
        (lambda: fb.nn.Linear(fb.QTensor.empty((2, 4, 32), "fp8_row")), ValueError, "weight has shape"),
        (lambda: fb.nn.Linear(fb.QTensor.empty((4, 32), "fp8_row"), torch.ones(32)), ValueError, "bias has shape"),
        (lambda: fb.nn.Linear.from_float(nn.Embedding(4, 32)), TypeError, "linear is a Embedding"),
        (lambda: fb.convert(mlp())(torch.ones(2, 161)), ValueError, "last axis must be 160"),
        (lambda: fb.convert(mlp())(torch.ones(2, 160, dtype=torch.int64)), TypeError, "dtype of input"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


# The layer


@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [(recipe, torch.bfloat16) for recipe in RECIPES]
    + [
        (recipe, dtype)
        for recipe in ("fp8", "fp8_weights", "nvfp4_weights")
        for dtype in (torch.float32, torch.float16)
    ],
    ids=str,
)
def test_a_layer_computes_its_recipe_in_the_dtype_of_its_input(real_device, recipe, dtype):
    linear = nn.Linear(160, 144, device=real_device)
    layer = fb.nn.Linear.from_float(linear, recipe)
    formats = fb.Recipe(*RECIPES[recipe])
    assert (layer.in_features, layer.out_features, layer.activation) == (160, 144, formats.activation)
    assert_same_bits(layer.weight, searched(linear.weight.detach(), formats.weight))
    assert torch.equal(layer.bias, linear.bias)
    for shape in [(160,), (0, 160), (2, 5, 160)]:
        x = torch.randn(shape, dtype=dtype, device=real_device)
        result = layer(x)
        assert result.dtype == dtype
        assert_layer(layer, x, result)


def test_a_layer_shares_a_qtensor_and_leaves_a_float_layer_alone():
    q = fb.quantize(torch.randn(48, 160), "fp8_1x128")
    layer = fb.nn.Linear(q, torch.ones(48), activation="fp8_row")
    assert (layer.weight.qtensor.data.data_ptr(), layer.weight.scale.stride()) == (q.data.data_ptr(), q.scale.stride())
    assert "weight=fp8_1x128, activation=fp8_row" in repr(layer)
    linear = nn.Linear(32, 4).eval()
    assert not fb.nn.Linear.from_float(linear).half().training
    assert (type(linear), linear.bias.dtype) == (nn.Linear, torch.float32)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_weights"])
@pytest.mark.parametrize("rows", [1, 300])
def test_autocast_sets_the_dtype_and_does_not_reach_the_accumulation(real_device, recipe, rows):
    layer = fb.nn.Linear.from_float(nn.Linear(160, 144, device=real_device), recipe)
    x = torch.randn(rows, 160, device=real_device)
    with torch.no_grad(), torch.autocast(real_device.type, torch.bfloat16):
        result = layer(x)
    assert result.dtype == torch.bfloat16
    assert_layer(layer, x if layer.activation else x.bfloat16(), result)


@pytest.mark.parametrize(
    ("recipe", "backend", "grad"),
    [
        ("fp8", "inductor", False),
        ("mxfp4", "inductor", False),
        ("fp8_tensor", "aot_eager", True),
        ("nvfp4", "aot_eager", False),
        ("int4_weights", "aot_eager", False),
        (AFFINE, "aot_eager", False),
    ],
)
def test_a_converted_model_compiles_whole(real_device, recipe, backend, grad):
    torch.compiler.reset()
    # Without the ReLU nothing is left for Inductor to build with a C++ compiler.
    model, other = (fb.convert(mlp(real_device, inner_of(recipe))[::2], recipe) for _ in range(2))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch.set_grad_enabled(grad):
        for rows in (3, 17):
            x = torch.randn(rows, 160, device=real_device)
            assert torch.equal(compiled(x), model(x))
        model.load_state_dict(other.state_dict())
        assert torch.equal(compiled(x), other(x))


@pytest.mark.gpu
def test_a_converted_model_replays_in_a_cuda_graph():
    model, x = fb.convert(mlp("cuda")).bfloat16(), torch.randn(5, 160, device="cuda", dtype=torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            result = model(x)
        x.normal_()
        graph.replay()
        assert torch.equal(result, model(x))


# Moving, copying, saving and loading


@pytest.mark.parametrize("recipe", EVERY_PART)
def test_casts_and_moves_keep_the_bits_of_the_weight(real_device, recipe):
    layer = fb.convert(nn.Linear(inner_of(recipe), 48), recipe)
    model, before = nn.Sequential(layer), copy.deepcopy(layer.weight)
    for change, dtype in [
        (lambda: model.to(real_device, torch.bfloat16), torch.bfloat16),
        (model.half, torch.float16),
        (model.float, torch.float32),
        (model.bfloat16, torch.bfloat16),
        (lambda: model.double().type(torch.float16), torch.float16),
    ]:
        change()
        assert_same_bits(layer.weight, before)
        assert (layer.bias.dtype, layer.weight.device) == (dtype, real_device)
    x = torch.randn(3, layer.in_features, dtype=dtype, device=real_device)
    assert_layer(layer, x, layer(x))


def through_torch(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_torch(m, weights_only=False)],
    ids=["deepcopy", "pickle", "torch.save"],
)
@pytest.mark.parametrize("recipe", EVERY_PART)
def test_a_copy_is_equal_and_independent(real_device, clone, recipe):
    model, x = fb.convert(mlp(real_device, inner_of(recipe)), recipe), torch.randn(3, 160, device=real_device)
    expected, twin = model(x), clone(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(twin(x), expected)


def test_pickles_name_no_private_module():
    pickled = pickle.dumps((fb.convert(mlp()), fb.Recipe("fp8_row")))
    assert b"fewbits._" not in pickled and b"fewbits.nn._" not in pickled


@pytest.mark.parametrize("target", ["copy", "assign", "meta", "to_empty"])
@pytest.mark.parametrize("transport", [through_torch, through_safetensors])
@pytest.mark.parametrize("recipe", [*EVERY_PART, fb.Recipe("fp8_1x128")])
def test_a_state_dict_round_trip_is_exact(real_device, recipe, transport, target):
    model = fb.convert(mlp(real_device, inner_of(recipe)), recipe)
    fresh = fb.convert(mlp("meta" if target in ("meta", "to_empty") else real_device, inner_of(recipe)), recipe)
    if target == "to_empty":
        fresh.to_empty(device=real_device)
    fresh.load_state_dict(transport(model.state_dict()), assign=target in ("assign", "meta"))
    assert_same_bits(fresh[2].weight, model[2].weight)
    x = torch.randn(3, 160, device=real_device)
    assert torch.equal(fresh.to(real_device)(x), model(x))


def handwritten_state(scale_dtype=torch.float32):
    """The layout that every later release must open."""
    return {
        "0.weight.data": torch.full((2, 32), 448.0).to(torch.float8_e4m3fn),
        "0.weight.scale": torch.full((1, 1), 2.0**-8).to(scale_dtype),
        "0.weight.format": torch.tensor(list(b"e4m3[128,128]"), dtype=torch.uint8),
        "0.bias": torch.zeros(2),
    }


def one_layer(device="cpu"):
    return fb.convert(nn.Sequential(nn.Linear(32, 2, device=device)), "fp8_weights")


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
def test_scales_load_exactly_from_narrower_types(real_device, dtype, assign):
    model = one_layer(real_device)
    model.load_state_dict(handwritten_state(dtype), assign=assign)
    assert (model.to(real_device)(torch.eye(32, device=real_device)) == 1.75).all()
    saved, expected = model.state_dict(), handwritten_state()
    assert list(saved) == list(expected)
    for key, tensor in saved.items():
        assert (tensor.dtype, tensor.float().tolist()) == (expected[key].dtype, expected[key].float().tolist())


def handwritten(recipe):
    """A converted layer of one row, and a state that makes every weight 1.75, or 1.5 where that needs 4 bits."""
    format, data, scales = {
        "mxfp8": (b"e4m3[1,32]:scale=e8m0", torch.full((1, 32), 448.0).to(torch.float8_e4m3fn), {"scale": [[2**-8]]}),
        "nvfp4": (
            b"e2m1[1,16]:scale=e4m3",
            torch.full((1, 16), 0x77, dtype=torch.uint8),
            {"scale": [[64.0, 64.0]], "global_scale": 2**-8},
        ),
    }[recipe]
    state = {"data": data, "format": torch.tensor(list(format), dtype=torch.uint8)}
    state |= {name: torch.tensor(values) for name, values in scales.items()}
    model = fb.convert(nn.Sequential(nn.Linear(32, 1, bias=False)), fb.Recipe(recipe))
    return model, {f"0.weight.{name}": part for name, part in state.items()}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
@pytest.mark.parametrize(("recipe", "value"), [("mxfp8", 1.75), ("nvfp4", 1.5)])
def test_no_kind_of_scale_is_lost_or_rounded(recipe, value, dtype, assign):
    model, state = handwritten(recipe)
    scales = [key for key in state if key.endswith("scale")]
    model.load_state_dict(state | {key: state[key].to(dtype) for key in scales}, assign=assign)
    assert (model(torch.eye(32)) == value).all()
    for lost in scales:
        with pytest.raises(RuntimeError, match=f"layer '0' cannot load its weight: .*must have exactly .*{lost}"):
            model.load_state_dict({key: state[key] for key in state if key != lost}, strict=False, assign=assign)
    for factor in (1.01, -1e9):
        with pytest.raises(RuntimeError, match=r"layer '0' cannot load its weight: scale .* must fit exactly"):
            model.load_state_dict(state | {"0.weight.scale": state["0.weight.scale"] * factor}, assign=assign)


def test_an_odd_row_does_not_load_into_the_even_one_of_as_many_bytes():
    odd, even = (fb.convert(nn.Linear(size, 2), "int4_weights") for size in (31, 32))
    with pytest.raises(RuntimeError, match=r"the saved weight has shape \(2, 31\)"):
        even.load_state_dict(odd.state_dict())


def test_the_end_codes_of_e8m0_scales_load_as_they_are_defined():
    model = one_layer()
    for code, value in [(0, 448 * 2.0**-127), (255, torch.nan)]:
        scale = torch.tensor([[code]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
        model.load_state_dict(handwritten_state() | {"0.weight.scale": scale})
        expected = torch.full((2, 32), value)
        torch.testing.assert_close(fb.dequantize(model[0].weight), expected, rtol=0, atol=0, equal_nan=True)


NO_WEIGHT = dict.fromkeys(["0.weight.data", "0.weight.scale", "0.weight.format"])
FP8_ONES = torch.ones(2, 32).to(torch.float8_e4m3fn)
MISFITS = {
    "unquantized": (NO_WEIGHT | {"0.weight": torch.ones(2, 32)}, "and then convert"),
    "another layout": (NO_WEIGHT | {"0.weight": FP8_ONES, "0.weight_scale_inv": torch.ones(1, 1)}, "scale_inv"),
    "no scale": ({"0.weight.scale": None}, "must have exactly .*0.weight.scale"),
    "no data": ({"0.weight.data": None}, "must have exactly 0.weight.data"),
    "no format": ({"0.weight.format": None}, "must have exactly .*0.weight.format"),
    "unknown part": ({"0.weight.zero_point": torch.ones(1, 1)}, "zero_point"),
    "another format": ({"0.weight.format": torch.tensor(list(b"e4m3[tensor]"), dtype=torch.uint8)}, "is fp8_tensor"),
    "cast data": ({"0.weight.data": torch.ones(2, 32, dtype=torch.bfloat16)}, "data has dtype"),
    "fnuz data": ({"0.weight.data": FP8_ONES.view(torch.float8_e4m3fnuz)}, "data has dtype"),
    "data that broadcasts": ({"0.weight.data": FP8_ONES[:1]}, "has shape"),
    "scale as bytes": ({"0.weight.scale": torch.ones(1, 1, dtype=torch.uint8)}, "scale has dtype"),
    "scale that rounds": ({"0.weight.scale": torch.ones(1, 1, dtype=torch.float64)}, "scale has dtype"),
    "misshapen scale": ({"0.weight.scale": torch.ones(2, 1)}, "scale has shape"),
}


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"strict": False, "assign": True}], ids=str)
@pytest.mark.parametrize("misfit", MISFITS)
def test_a_weight_that_does_not_fit_is_refused_by_name(misfit, options):
    changes, message = MISFITS[misfit]
    state = {key: value for key, value in (handwritten_state() | changes).items() if value is not None}
    model = one_layer()
    before = copy.deepcopy(model[0].weight)
    with pytest.raises(RuntimeError, match=f"layer '0' cannot load its weight: .*{message}"):
        model.load_state_dict(state, **options)
    assert_same_bits(model[0].weight, before)


def test_absent_weights_and_stray_keys_are_reported_as_usual():
    result = one_layer().load_state_dict({"0.bias": torch.ones(2), "0.other": torch.ones(2)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (list(NO_WEIGHT), ["0.other"])


def test_a_float_model_does_not_take_fp8_codes_for_weights():
    with pytest.raises(RuntimeError, match=r'Missing key.*"0.weight"'):
        nn.Sequential(nn.Linear(32, 2)).load_state_dict(handwritten_state())


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_loading_into_a_meta_model_needs_assign():
    model = one_layer("meta")
    assert model(torch.empty(3, 32, device="meta")).shape == (3, 2)
    with pytest.raises(RuntimeError, match=r"layer '0'.*assign=True"):
        model.load_state_dict(handwritten_state())
