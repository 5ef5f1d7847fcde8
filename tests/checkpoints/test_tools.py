"""Each format's own tool quantizes SmolLM2's first two layers, and its own decoder says what the weights are.

The tools are none of our dependencies, so each test runs only where its tool is installed.
"""

from pathlib import Path

import pytest
import torch
import transformers
from loaded_cases import load, quantized_layers, tensors_of

import fewbits as fb

pytestmark = pytest.mark.hub
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (Path(fb.__file__).parent / "_cli/prose.txt").read_text()
LM = transformers.AutoModelForCausalLM


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    LM.from_pretrained(NAME, num_hidden_layers=2).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path_factory, monkeypatch):
    """Some tools leave logs in the working folder."""
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))


def tool(request, name):
    """The module, and the source, which is fetched only for a tool that is there."""
    return pytest.importorskip(name), request.getfixturevalue("source")


def assert_decoded_alike(folder, decode):
    """`decode` gives a layer's [N, K] in the dtype that the tool rounds its values to."""
    layers = quantized_layers(load(folder, dtype=torch.float32))
    assert len(layers) == 14
    for name, layer in layers.items():
        theirs = decode(name)
        assert torch.equal(layer.weight.to(theirs.dtype), theirs), name


def test_autoawq(request, tmp_path):
    awq, source = tool(request, "awq")
    from awq.utils.packing_utils import dequantize_gemm

    model, tokenizer = (
        awq.AutoAWQForCausalLM.from_pretrained(source),
        transformers.AutoTokenizer.from_pretrained(source),
    )
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    model.quantize(tokenizer, settings, calib_data=TEXT.split("\n\n")[:3], max_calib_seq_len=256, max_calib_samples=3)
    model.save_quantized(str(tmp_path))
    stored = tensors_of(tmp_path)
    assert_decoded_alike(
        tmp_path,
        lambda name: dequantize_gemm(*(stored[f"{name}.{each}"] for each in ("qweight", "qzeros", "scales")), 4, 64).T,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4, "sym": True, "desc_act": False},
        {"bits": 4, "sym": False, "desc_act": True},
        {"bits": 8, "sym": False, "desc_act": True, "format": "gptq_v2"},
    ],
    ids=str,
)
def test_gptqmodel(request, tmp_path, monkeypatch, settings):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # the fewest that it starts with
    gptq, source = tool(request, "gptqmodel")
    config = gptq.QuantizeConfig(group_size=64, device="cpu", offload_to_disk=False, **settings)
    model = gptq.GPTQModel.load(source, config)
    model.quantize(TEXT.split("\n\n"), batch_size=1)
    model.save(str(tmp_path))
    theirs = gptq.GPTQModel.load(str(tmp_path), device="cpu", backend=gptq.BACKEND.TORCH, dtype=torch.float16).model
    assert_decoded_alike(tmp_path, lambda name: theirs.get_submodule(name).dequantize_weight().T)


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("auto_round", {"sym": True}),
        ("auto_round", {"sym": False}),
        ("auto_round", {"bits": 8}),
        ("auto_gptq", {}),
        ("auto_awq", {}),
    ],
    ids=str,
)
def test_autoround(request, tmp_path, format, settings):
    """Its decoder is in each layer's `forward`, which an identity matrix gives the weights of."""
    auto_round, source = tool(request, "auto_round")
    rounder = auto_round.AutoRound(source, **({"bits": 4, "group_size": 64} | settings), iters=0, disable_opt_rtn=True)
    rounder.quantize_and_save(str(tmp_path), format=format)
    (folder,) = [path.parent for path in tmp_path.rglob("config.json")]
    theirs = LM.from_pretrained(
        folder, quantization_config=transformers.AutoRoundConfig(backend="torch"), dtype=torch.float16
    )

    def decode(name):
        layer = theirs.get_submodule(name)
        return layer(torch.eye(getattr(layer, "infeatures", None) or layer.in_features, dtype=torch.float16)).T

    assert_decoded_alike(folder, decode)


@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes(request, tmp_path, nested):
    bnb, source = tool(request, "bitsandbytes")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    (model := LM.from_pretrained(source, quantization_config=config, dtype=torch.float32)).save_pretrained(tmp_path)
    weights = {name: each.weight for name, each in model.named_modules() if isinstance(each, bnb.nn.Linear4bit)}
    assert_decoded_alike(
        tmp_path, lambda name: bnb.functional.dequantize_4bit(weights[name].data, weights[name].quant_state)
    )


def test_torchao(request, tmp_path):
    ao, source = tool(request, "torchao.quantization")
    config = transformers.TorchAoConfig(ao.Float8WeightOnlyConfig())
    (model := LM.from_pretrained(source, quantization_config=config)).save_pretrained(tmp_path)
    assert_decoded_alike(tmp_path, lambda name: model.get_submodule(name).weight.dequantize())


@pytest.mark.parametrize("scheme", ["fp8", "ptpc_fp8", "int8", "int4_wo_64", "uint4_wo_64", "mxfp4"])
def test_quark(request, tmp_path, scheme):
    quark, source = tool(request, "quark.torch")
    model = LM.from_pretrained(source, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXT[:200], return_tensors="pt").input_ids
    quantizer = quark.ModelQuantizer(quark.LLMTemplate.get("llama").get_config(scheme))
    model = quantizer.quantize_model(model, torch.utils.data.DataLoader(tokens))
    layers = {name: each for name, each in model.named_modules() if name.endswith("_proj")}
    weights = {name: each.get_quant_weight(each.weight).detach().clone() for name, each in layers.items()}
    quark.export_safetensors(quantizer.freeze(model), str(tmp_path))
    assert_decoded_alike(tmp_path, weights.__getitem__)
