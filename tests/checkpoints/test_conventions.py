"""Each published convention loads to the very weights that it describes, or is refused for its real cause."""

import json

import pytest
import torch
from loaded_cases import Q, edit, load, quantized_layers, tensors_of, write
from published_cases import (
    AWQ,
    GPTQ,
    INTERLEAVED,
    NF4,
    assert_loads_as,
    awq,
    blocks,
    compressed_config,
    either,
    fp8,
    gptq,
    integers,
    mx,
    nf4,
    nvfp4,
    packed,
    publish,
    unquantized,
    words,
)
from written_cases import TOKENS, small_model

import fewbits as fb
from fewbits._checkpoints.folder.shards import Shards
from fewbits._formats import canonical

DOWN, SCALE = "model.layers.0.mlp.down_proj", torch.tensor(0.02)
ASYMMETRIC = GPTQ | {"sym": False}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": True, "data_type": "int"}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"model.layers.0.mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16}},
    "config_groups": {"0": {"input_activations": {"num_bits": 4}}},
}
FP8_ATTENTION = {f"model.layers.0.self_attn.{each}_proj": {"quant_algo": "FP8"} for each in "qkvo"}


def quark(weight, inputs=None, method="reorder", **more):
    scheme = {"weight": weight, "input_tensors": inputs, "output_tensors": None, "bias": None}
    return {"quant_method": "quark", "export": {"pack_method": method}, "global_quant_config": scheme} | more


def spec(dtype, qscheme, **more):
    return {"dtype": dtype, "qscheme": qscheme, "is_dynamic": False} | more


def quark_integers(bits, signed, nibbles=INTERLEAVED):
    def encode(_, weight):
        codes, zero, scale, _, values = integers(weight, bits, 64, signed)
        codes, zero = ((each - signed * 2 ** (bits - 1)).T for each in (codes, zero))
        codes, zero = (words(each, 4, nibbles) if bits == 4 else each.to(torch.int8) for each in (codes, zero))
        return {"weight": codes, "weight_scale": scale.T, "weight_zero_point": zero}, values

    return encode


def llm_int8(_, weight):
    codes, largest = torch.randint(-127, 128, weight.shape).to(torch.int8), weight.abs().amax(1)
    return {"weight": codes, "SCB": largest, "weight_format": torch.tensor(0).byte()}, codes * (largest / 127)[:, None]


def in_four_axes(name, weight):
    parts, values = blocks("weight_scale")(name, weight)
    return parts | {"weight_scale": parts["weight_scale"][:, None, :, None]}, values


GROUPED, PER_TENSOR = {"group_size": 64, "ch_axis": 1}, spec("fp8_e4m3", "per_tensor")
MXFP4 = spec("fp4", "per_group", group_size=32, scale_format="e8m0")
# The config, the encoder, and the formats of the query's weight and input.
CASES = {
    "awq": (AWQ, awq(), "int4[1,64]:scale=f16:zero_point=True", None),
    "awq by row": (AWQ | {"group_size": -1, "zero_point": False}, awq(-1, True), "int4[1,-1]:scale=f16", None),
    "gptq": (GPTQ, gptq(), "int4[1,64]:scale=f16", None),
    "gptq with zero points": (ASYMMETRIC, gptq(symmetric=False), "int4[1,64]:scale=f16:zero_point=True", None),
    "gptq whose zeros borrow": (
        ASYMMETRIC | {"meta": {"quantizer": ["gptqmodel:4.0"]}},
        gptq(symmetric=False, least=0),
        "int4[1,64]:scale=f16:zero_point=True",
        None,
    ),
    "gptq 2": (
        ASYMMETRIC | {"checkpoint_format": "gptq_v2"},
        gptq(symmetric=False, less=0, least=0),
        "int4[1,64]:scale=f16:zero_point=True",
        None,
    ),
    "gptq in 8 bits": (GPTQ | {"bits": 8, "group_size": -1}, gptq(8, -1), "int8[1,-1]", None),
    "gptq scattered": (GPTQ | {"group_size": 96}, gptq(size=96, scattered=True), "int4[1,96]:scale=f16", None),
    "gptq scattered in 8 bits": (
        ASYMMETRIC | {"bits": 8},
        gptq(8, symmetric=False, scattered=True),
        "int8[1,64]:zero_point=True",
        None,
    ),
    "gptq by layer": (
        GPTQ | {"dynamic": {"-:.*down": {}, r"+:.*\.[qd]\w*_proj": {"bits": 8, "group_size": 32}}},
        either("q_proj", gptq(8, 32), either("down", unquantized, gptq())),
        "int8[1,32]",
        None,
    ),
    "autoround": (
        ROUND | {"packing_format": "auto_round:auto_gptq", "extra_config": {Q: {"bits": 8}, ".*down.*": {"bits": 16}}},
        either("q_proj", gptq(8, indexed=False), either("down", unquantized, gptq(indexed=False, signs=True))),
        "int8[1,64]",
        None,
    ),
    "autoround 2": (
        ROUND | {"packing_format": "auto_round"},
        gptq(less=0, indexed=False),
        "int4[1,64]:scale=f16",
        None,
    ),
    "autoround as awq": (
        ROUND | {"packing_format": "auto_round:auto_awq", "sym": False},
        awq(),
        "int4[1,64]:scale=f16:zero_point=True",
        None,
    ),
    "actorder": (
        compressed_config(actorder="group", symmetric=False),
        packed(True, False),
        "int4[1,64]:scale=f16:zero_point=True",
        None,
    ),
    "nf4": (NF4, nf4(), "nf4[1,64]", None),
    "nf4 posing as floats": (
        {"load_in_4bit": True} | NF4 | {"quant_method": None},
        nf4(False, torch.bfloat16),
        "nf4[1,64]",
        None,
    ),
    "llm.int8": ({"quant_method": "bitsandbytes", "load_in_8bit": True}, llm_int8, "int8[1,-1]", None),
    "quark fp8": (quark(PER_TENSOR, PER_TENSOR), fp8(False, input_scale=SCALE), "e4m3[tensor]", "e4m3[tensor] static"),
    "quark by layer": (
        quark(
            MXFP4,
            MXFP4 | {"is_dynamic": True},
            layer_quant_config={
                "*self_attn*": {
                    "weight": spec("fp8_e4m3", "per_channel", ch_axis=0),
                    "input_tensors": spec("fp8_e4m3", "per_channel", ch_axis=1, is_dynamic=True),
                }
            },
        ),
        either("self_attn", fp8(True, flat=True), mx(4)),
        "e4m3[1,-1]",
        "e4m3[1,-1]",
    ),
    "quark int4": (quark(spec("int4", "per_group", **GROUPED)), quark_integers(4, True), "int4[1,64]:scale=f16", None),
    "quark uint4": (
        quark(spec("uint4", "per_group", symmetric=False, **GROUPED), method="order"),
        quark_integers(4, False, range(8)),
        "uint4[1,64]:scale=f16:zero_point=True",
        None,
    ),
    "quark int8": (quark(spec("int8", "per_group", **GROUPED)), quark_integers(8, True), "int8[1,64]", None),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, fp8(True), "e4m3[1,-1]", "e4m3[1,-1]"),
    "mxfp8": ({"quant_method": "mxfp8"}, mx(8, "weight_scale_inv"), *["e4m3[1,32]:scale=e8m0"] * 2),
    "minimax's spelling": ({"quant_method": "fp8", "fmt": "float8_e4m3fn"}, blocks(), "e4m3[128,128]", "e4m3[1,128]"),
    "modelopt mixed": (
        MIXED | {"quant_method": "modelopt", "quantized_layers": MIXED["quantized_layers"] | FP8_ATTENTION},
        either("mlp", nvfp4, fp8(False, input_scale=SCALE)),
        "e4m3[tensor]",
        "e4m3[tensor] static",
    ),
    "modelopt over fp8": (
        MIXED | {"quant_method": "fp8", "weight_block_size": [128, 128]},
        either("mlp", nvfp4, blocks("scale")),
        "e4m3[128,128]",
        "e4m3[1,128]",
    ),
    "modelopt weights alone": (
        {"quant_algo": "NVFP4", "config_groups": {"0": {"input_activations": None}}},
        nvfp4,
        "e2m1[1,16]:scale=e4m3",
        None,
    ),
    "modelopt mxfp8": ({"quant_algo": "MXFP8"}, mx(8), *["e4m3[1,32]:scale=e8m0"] * 2),
    "modelopt blocks": ({"quant_algo": "fp8_pb_wo"}, in_four_axes, "e4m3[128,128]", None),
}


def formats(layer):
    to = layer.activation
    return canonical(layer.weight.format), to and (
        canonical(to) if isinstance(to, fb.Format) else f"{canonical(to.format)} static"
    )


@pytest.mark.parametrize("name", CASES)
def test_a_convention_gives_its_weights_and_its_inputs(tmp_path, name, real_device):
    config, encode, *wanted = CASES[name]
    assert_loads_as(tmp_path, publish(tmp_path, "llama", config, encode), device=real_device)
    assert formats(load(tmp_path).get_submodule(Q)) == tuple(wanted)


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq scattered", "nf4"])
def test_sizes_that_fill_neither_words_nor_groups(tmp_path, name):
    model = small_model("llama", torch.float32, hidden_size=160, **({} if name == "nf4" else {"intermediate_size": 77}))
    assert_loads_as(tmp_path, publish(tmp_path, model, *CASES[name][:2]))


@pytest.mark.parametrize("name", ["awq", "gptq 2", "nf4", "modelopt weights alone"])
def test_experts(tmp_path, name):
    assert_loads_as(
        tmp_path, publish(tmp_path, small_model("mixtral", torch.float32, num_local_experts=2), *CASES[name][:2])
    )


@pytest.mark.parametrize(
    ("file", "settings", "inside", "encode"),
    [
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True}, None, awq()),
        ("quantize_config.json", {"bits": 4, "group_size": 64}, None, gptq()),
        ("quantize_config.json", {"bits": 4, "checkpoint_format": "gptq_v2"}, GPTQ, gptq(less=0)),
    ],
)
def test_a_config_in_a_file_of_its_own(tmp_path, file, settings, inside, encode):
    expected = publish(tmp_path / "source", "llama", inside, encode)
    (tmp_path / "source" / file).write_text("\ufeff" + json.dumps(settings))
    edit(tmp_path / "source", {f"{DOWN}.bias": torch.zeros(256)})  # as AutoGPTQ wrote
    assert_loads_as(tmp_path / "source", expected)
    load(tmp_path / "source").save_pretrained(tmp_path / "new")
    assert not (tmp_path / "new" / file).exists()
    assert_loads_as(tmp_path / "new", expected)


@pytest.mark.parametrize("granularity", [None, "PerRow", "PerTensor"])
def test_torchao_as_it_decodes_its_own_weights(tmp_path, granularity):
    ao = pytest.importorskip("torchao.quantization")
    from safetensors.torch import save_file
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    model = small_model("llama", torch.float32, tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    state, shared = tensors_of(tmp_path), getattr(ao, granularity or "PerRow")()
    inputs = granularity and QuantizeTensorToFloat8Kwargs(granularity=shared)
    for key in [key for key in state if key.endswith("_proj.weight")]:
        state[key] = ao.Float8Tensor.from_hp(state[key], granularity=shared, act_quant_kwargs=inputs)
        model.get_parameter(key).data = state[key].dequantize()
    tensors, metadata = flatten_tensor_state_dict(state)
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    kind = "Float8DynamicActivationFloat8WeightConfig" if granularity else "Float8WeightOnlyConfig"
    write(tmp_path, quantization_config={"quant_method": "torchao", "quant_type": {"default": {"_type": kind}}})
    assert_loads_as(tmp_path, model)
    format = "e4m3[tensor]" if granularity == "PerTensor" else "e4m3[1,-1]"
    assert formats(load(tmp_path).get_submodule(Q)) == (format, granularity and format)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"metadata of .* does not describe"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *((GPTQ | {"bits": bits}, f"bits is {bits}; it must be 4 or 8") for bits in (2, 3, 5, 6)),
        (GPTQ | {"dynamic": {".*": {"bits": 3}}}, "bits is 3"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "Marlin's layout"),
        (GPTQ | {"is_marlin_format": True}, "Marlin's layout"),
        (GPTQ | {"format": "bitblas"}, "format is 'bitblas'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"rotation": "hadamard"}, "rotated as the model runs"),
        (GPTQ | {"adapter": {"name": "lora"}}, "low-rank corrections"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ | {"bits": 3}, "bits is 3"),
        (ROUND | {"packing_format": "auto_round", "extra_config": {Q: {"bits": 2}}}, "bits is 2"),
        (ROUND | {"packing_format": "auto_round:llm_compressor", "data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (ROUND | {"rotation_config": {"block_size": 32}}, "rotated as the model runs"),
        (NF4 | {"bnb_4bit_quant_type": "fp4"}, "fp4 is a table of its own"),
        (quark([MXFP4, PER_TENSOR]), "2 stages"),
        (quark(spec("fp6_e2m3", "per_group")), "dtype is 'fp6_e2m3'"),
        ({"quant_algo": "W4A8_AWQ"}, "pre_quant_scale"),
        ({"quant_method": "torchao", "quant_type": {"default": {"_type": "Int4WeightOnlyConfig"}}}, "Int4WeightOnly"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "exl3", "bits": 4}, "quant_method is 'exl3'"),
    ],
)
def test_what_cannot_be_read_is_refused_from_the_config_alone(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(("wrong", "said"), [({"bits": 8}, r"int8\[1,64\]"), ({"group_size": 32}, r"int4\[1,32\]")])
def test_tensors_of_another_scheme_are_refused_with_the_configs(tmp_path, wrong, said):
    publish(tmp_path, "llama", GPTQ | wrong, gptq())
    with pytest.raises(ValueError, match=f"has shape .*, since the quantization config says {said}"):
        load(tmp_path)


def test_tensors_of_another_convention_are_not_blamed_on_the_number_of_layers(tmp_path):
    publish(tmp_path, "llama", compressed_config(), awq())
    with pytest.raises(ValueError, match=r"qweight.* under the config's quant_method$"):
        load(tmp_path)


def test_gguf_is_named(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").touch()
    for source in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(ValueError, match="GGUF"):
            load(source)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ValueError, match="GGUF"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message", "early"),
    [
        ("gptq", {f"{Q}.B": torch.zeros(1)}, "Marlin's layout", True),
        ("gptq", {f"{Q}.lora_A": torch.zeros(1)}, "low-rank correction", True),
        ("quark fp8", {f"{Q}.input_rotation": torch.zeros(1)}, "rotates a layer's input", True),
        ("awq", {f"{Q}.qzeros": None}, f"{Q}.qzeros' is missing", True),
        ("awq", {f"{Q}.qweight": lambda words: words.T}, "qweight.* has shape", True),
        ("nf4", {f"{Q}.weight.quant_state.bitsandbytes__nf4": torch.zeros(3).byte()}, "quant_state.* JSON", True),
        ("nf4", {f"{Q}.weight.nested_absmax": None}, "nested_absmax' is missing", True),
        ("nf4", {f"{Q}.weight.quant_map": lambda table: table.flip(0)}, "not the table of NF4", False),
        ("gptq", {f"{DOWN}.bias": torch.ones(256)}, "bias.* has no place", False),
        ("gptq", {f"{Q}.qzeros": lambda words: words + 0x11111111}, "qzeros.* symmetric", False),
        ("gptq", {f"{Q}.g_idx": lambda groups: groups // 2}, "g_idx.* its full size", False),
        ("gptq", {f"{Q}.scales": lambda scales: scales / 0}, "scales.* NaN or infinity", False),
        ("gptq with zero points", {f"{Q}.qzeros": lambda words: words | 0xF0}, "zero point of 0", False),
    ],
)
def test_bad_tensors(tmp_path, monkeypatch, name, changes, message, early):
    publish(tmp_path, "llama", *CASES[name][:2])
    edit(tmp_path, changes)
    read, real = [], Shards.read
    monkeypatch.setattr(Shards, "read", lambda *args: read.append(args[0][args[1]].nbytes) or real(*args))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
    assert not early or max(read, default=0) < 1000


@pytest.mark.parametrize(
    ("name", "asked", "keys", "capacity"),
    [
        ("modelopt mixed", {"kv_cache_quant_algo": "FP8"}, ("k_proj.k_scale", "v_proj.v_scale"), None),
        ("quark fp8", {}, ("k_proj.output_scale", "v_proj.output_scale"), 16),
        ("minimax's spelling", {}, ("k_scale", "v_scale"), None),
    ],
)
@torch.no_grad()
def test_an_fp8_cache_takes_the_checkpoints_scales(tmp_path, reference, name, asked, keys, capacity):
    from fewbits.integrations.transformers import FP8Cache

    config, encode = CASES[name][:2]
    publish(tmp_path, "llama", config | asked, encode)
    scales = {f"model.layers.0.self_attn.{key}": each for key, each in zip(keys, (SCALE, 3 * SCALE), strict=True)}
    edit(tmp_path, {key: each.clone() for key, each in scales.items()})
    load(tmp_path).save_pretrained(tmp_path / "again", portable=False)
    model = load(tmp_path / "again", attn_implementation="fewbits")
    plain = model(TOKENS, use_cache=True).past_key_values.layers[0]
    ours = model(TOKENS, past_key_values=FP8Cache(model.config, capacity)).past_key_values.layers[0]
    doubled = (2 * SCALE, 3 * SCALE)  # that of the keys, which leaves room to centre them
    for found, exact, scale in zip((ours.keys, ours.values), (plain.keys, plain.values), doubled, strict=True):
        assert torch.equal(fb.dequantize(found)[:, :, :8], fb.dequantize(fb.quantize(exact, "fp8_tensor", scale=scale)))
    write(tmp_path, quantization_config=config | {"kv_cache_quant_algo": "NVFP4"} if asked else config)
    edit(tmp_path, {} if asked else {next(iter(scales)): torch.ones(2)})
    with pytest.warns(UserWarning, match="computes its own scales"):
        assert not hasattr(load(tmp_path).config, "fewbits_cache_scales")


def test_a_model_in_nf4_is_saved_for_fewbits_alone(tmp_path):
    expected = publish(tmp_path / "source", "llama", NF4, nf4())
    model = load(tmp_path / "source")
    with pytest.raises(ValueError, match="portable=False"):
        model.save_pretrained(tmp_path / "new")
    model.save_pretrained(tmp_path / "new", portable=False)
    assert len(quantized_layers(model)) == 7
    assert_loads_as(tmp_path / "new", expected)
