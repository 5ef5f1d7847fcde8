"""Every architecture in every recipe: what is written is the same model in each reader, or is refused with a remedy.

By default each architecture takes one recipe, which the seed chooses. FEWBITS_TEST_ARCHITECTURES=1 runs them all.
"""

import ast
import os
import re
import warnings

import pytest
import torch
import transformers
from architectures import ARCHITECTURES, inputs_of, run, tiny
from conftest import FIRST_SEED
from packaging.version import Version
from served import assert_not_misread
from written_cases import (
    assert_refused_by_transformers,
    assert_same_layers,
    assert_same_weights,
    described,
    with_tokenizer,
    with_weights_of,
)

import fewbits as fb
from fewbits._checkpoints.quantizing import quantize_checkpoint
from fewbits.nn._recipes import NAMED

pytestmark = [
    pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="it does not cast renamed tensors"),
    pytest.mark.usefixtures("reference"),
    pytest.mark.filterwarnings("ignore:some layers stay unquantized"),
    pytest.mark.filterwarnings("error:fewbits.load reads"),
]


def sample(names, offset=0):
    """Names, recipes and dtypes. The dtypes alternate."""
    recipes, whole = list(NAMED), os.environ.get("FEWBITS_TEST_ARCHITECTURES")
    return [
        pytest.param(name, recipe, dtype, id=f"{name}-{recipe}-{str(dtype).removeprefix('torch.')}")
        for row, name in enumerate(names)
        for column, recipe in enumerate(recipes)
        for dtype in [(torch.float32, torch.bfloat16)[(row // 2 + column + offset + FIRST_SEED) % 2]]
        if whole or column == (row + offset + FIRST_SEED) % len(recipes)
    ]


def distance(first, second):
    return float((first - second).norm() / second.norm())


def assert_transformers_agrees(name, ours, folder):
    """Both with the checkpoint's activations, which it rounds by its own rules, and without."""
    options = {}
    if (method := described(folder)["quant_method"]) != "compressed-tensors":  # with a GPU these would stay quantized
        kind = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}[method]
        options = {"quantization_config": kind(dequantize=True)}
    with warnings.catch_warnings(action="ignore"):
        theirs, loading = type(ours).from_pretrained(folder, output_loading_info=True, **options)
    assert not loading["missing_keys"] and not loading["mismatched_keys"], loading
    if theirs.can_generate():  # first, since it does not start with a call of the model
        theirs.generate(**inputs_of(name, theirs.dtype), max_new_tokens=1)
    plain, result = with_weights_of(ours, tiny(name, ours.dtype)), run(name, theirs)
    noise = distance(run(name, ours), run(name, plain))
    if theirs.dtype != ours.dtype:  # compressed-tensors has these formats in bfloat16 alone
        assert theirs.dtype == torch.bfloat16 and re.search("mx|nv", described(folder)["format"])
        plain = with_weights_of(ours, tiny(name, torch.bfloat16))
    expected = run(name, plain)
    # Products round alike, so only the last bits of the weights may differ: float32's, or bfloat16's twice over.
    rounding = 2.0**-16 if theirs.dtype == torch.float32 else 2.0**-5
    # Two roundings of the activations are about as far from the exact result.
    assert distance(result, expected) <= 3 * noise + rounding
    for module in theirs.modules():
        module.quantization_enabled = False
    assert distance(run(name, theirs), expected) <= rounding
    weights = dict(theirs.named_parameters())
    for stem, experts in theirs.named_modules():
        if type(experts).__name__ == "SequentialLlama4TextExperts":
            gate, up, down = (
                torch.stack([getattr(each, f"{part}_proj").weight.mT for each in experts])
                for part in ("gate", "up", "down")
            )
            weights |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 2), f"{stem}.down_proj": down}
    for key, weight in plain.named_parameters():
        error = (weights[key].double() - weight.double()).abs()
        assert (error <= weight.double().abs() * 2 * torch.finfo(theirs.dtype).eps).all(), key


def assert_saved(name, model, folder, **options):
    if not folder.exists():
        model.save_pretrained(folder, **options)
    assert torch.equal(run(name, fb.load(folder, device="cpu")), run(name, model))
    assert_not_misread(folder)
    if options:
        assert_refused_by_transformers(type(model), folder)
    else:
        assert_transformers_agrees(name, model, folder)


def cause(error):
    return re.sub(r"\d+|experts in \S+", "_", re.search(r" \((.*?)\)(;|\. |$)", str(error))[1])


def command(source, folder, recipe, portable=True):
    options = {"skip": (), "device": torch.device("cpu"), "overwrite": False, "shard_size": 2**18}
    return quantize_checkpoint(str(source), folder, recipe, portable=portable, progress=lambda *_: None, **options)


@pytest.mark.parametrize(("name", "recipe", "dtype"), sample(ARCHITECTURES))
def test_save_pretrained(tmp_path, record_property, name, recipe, dtype):
    model = fb.convert(tiny(name, dtype), recipe)
    try:
        model.save_pretrained(tmp_path / "saved", portable=True)
    except ValueError as error:
        message = str(error)
    else:
        record_property("outcome", "same")
        return assert_saved(name, model, tmp_path / "saved")
    assert not os.listdir(tmp_path) and "portable=False" in message, message
    record_property("outcome", f"refused: {cause(message)}")
    assert_saved(name, model, tmp_path / "private", portable=False)
    if nearest := re.search(r"nearest recipe that works is (\w+)", message):
        assert_saved(name, fb.convert(tiny(name, dtype), nearest[1]), tmp_path / "nearest")
    if patterns := re.search(r"skip=\[\*Recipe.skip, (.*?)\]", message):
        skipping = fb.Recipe(*NAMED[recipe], skip=[*fb.Recipe.skip, *ast.literal_eval(f"[{patterns[1]}]")])
        assert_saved(name, fb.convert(tiny(name, dtype), skipping), tmp_path / "skipping")


@pytest.mark.parametrize(("name", "recipe", "dtype"), sample(ARCHITECTURES, offset=5))
def test_the_command(tmp_path, record_property, name, recipe, dtype):
    def quantized(recipe, portable):
        folder = tmp_path / f"{recipe}-{portable}"
        report = command(tmp_path / "source", folder, recipe, portable)
        loaded = fb.load(folder, device="cpu")
        weights = dict(with_weights_of(loaded, tiny(name, dtype)).named_parameters())
        layers = {each["name"] for each in report["layers"]}
        for key, weight in original.named_parameters():
            is_quantized = key.rpartition(".")[0] in layers and not key.endswith("bias")
            # Half a step of e4m3, or 1/3 of that of 4 bits.
            bound = (0.2 if "4" in recipe else 2**-4) if is_quantized else 0
            assert (weights[key] - weight).double().norm() <= bound * weight.double().norm(), key
        assert_not_misread(folder)
        if "transformers" in report["refused_by"]:
            assert not portable and run(name, loaded).isfinite().all()
            assert_refused_by_transformers(type(loaded), folder)
        else:
            assert_transformers_agrees(name, loaded, folder)
        return report

    (original := tiny(name, dtype)).save_pretrained(tmp_path / "source")
    try:
        report = quantized(recipe, True)
    except ValueError as error:
        nearest = re.search(r"nearest recipe that works is (\w+)", message := str(error))
        assert nearest or "--no-portable" in message, message
        record_property("outcome", f"refused: {cause(message)}")
        if nearest:
            quantized(nearest[1], True)
        if "--no-portable" in message:
            quantized(recipe, False)
    else:
        record_property("outcome", "same, with some layers left" if report["portable_only"] else "same")


def test_a_weight_that_is_only_read_does_not_stop_a_save(tmp_path):
    assert_saved("jamba", fb.convert(tiny("jamba"), "fp8"), tmp_path / "saved")


def test_a_layer_with_weight_in_its_name_keeps_its_scales(tmp_path):
    model = fb.convert(tiny("qwen4_text"), "fp8")
    assert any("inject_weight" in name and isinstance(each, fb.nn.Linear) for name, each in model.named_modules())
    assert_saved("qwen4_text", model, tmp_path / "saved")


@pytest.mark.parametrize("writer", ["save_pretrained", "command"])
@pytest.mark.parametrize(("name", "recipe", "dtype"), sample(["bert"]))
def test_a_sentence_model(tmp_path, record_property, name, recipe, dtype, writer):
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    source, folder, texts = tmp_path / "source", tmp_path / "written", ["a ferry", "crossed the river"]
    config = tiny(name).config
    config.vocab_size = 257
    with_tokenizer(tmp_path / "encoder", 32)
    transformers.AutoTokenizer.from_pretrained(tmp_path / "encoder", pad_token="<s>").save_pretrained(
        tmp_path / "encoder"
    )
    transformers.AutoModel.from_config(config, dtype=dtype).save_pretrained(tmp_path / "encoder")
    parts = [
        modules.Transformer(str(tmp_path / "encoder")),
        modules.Pooling(128, "max"),
        modules.Dense(128, 64).to(dtype),
    ]
    library.SentenceTransformer(modules=parts, device="cpu").save_pretrained(str(source))

    def opened(path):
        return library.SentenceTransformer(str(path), device="cpu")

    def encoded(model):
        return model.encode(texts, convert_to_tensor=True).double()

    ours = opened(source)
    if writer == "command":
        command(source, folder, recipe)
    else:
        with pytest.raises(ValueError, match="with a recipe that skips the rest"):  # its Dense is no such model
            fb.convert(opened(source), recipe).save_pretrained(str(tmp_path / "whole"))
        fb.convert(ours, fb.Recipe(*NAMED[recipe], skip="2")).save_pretrained(str(folder))
        assert_same_layers(fb.load(folder, device="cpu"), ours[0].auto_model)
    loaded = fb.load(folder, device="cpu")
    ours[0].model = loaded
    with_weights_of(loaded, (plain := opened(source))[0].auto_model)
    theirs, expected = opened(folder), encoded(plain)
    rounding = 2.0**-16 if theirs[0].auto_model.dtype == torch.float32 else 2.0**-5
    assert distance(encoded(theirs), expected) <= 3 * distance(encoded(ours), expected) + rounding
    record_property("outcome", "same")


@pytest.mark.parametrize(("name", "recipe", "dtype"), sample(["dit"]))
@torch.no_grad()
def test_a_diffusers_transformer_is_saved_quantized_and_reverted(tmp_path, record_property, name, recipe, dtype):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    sizes = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 1, "sample_size": 4}
    inputs = torch.randn(1, 4, 4, 4, dtype=dtype), torch.tensor([3]), torch.tensor([5])
    model, twin = (fb.convert(kind(**sizes).to(dtype).eval(), recipe) for _ in range(2))
    model.save_pretrained(tmp_path)
    assert torch.equal(kind.from_pretrained(tmp_path, torch_dtype=dtype)(*inputs)[0], model(*inputs)[0])
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin(*inputs)[0], model(*inputs)[0])
    fb.revert(model).save_pretrained(tmp_path)
    theirs = kind.from_pretrained(tmp_path, torch_dtype=dtype)
    assert_same_weights(theirs.state_dict(), with_weights_of(twin, kind(**sizes).to(dtype)).state_dict())
    assert theirs(*inputs)[0].isfinite().all()
    record_property("outcome", "same")
