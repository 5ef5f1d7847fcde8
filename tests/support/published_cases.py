"""Checkpoints in the conventions that others publish, written from their descriptions with random codes.

An encoder takes a layer's name and its [N, K] weight, and gives the tensors to store and the values that they mean.
"""

import json
import re

import safetensors.torch
import torch
import transformers
from loaded_cases import in_blocks, load, tensors_of, write
from written_cases import TOKENS, small_model

import fewbits as fb
from fewbits._formats import ELEMENTS

INTERLEAVED = (0, 2, 4, 6, 1, 3, 5, 7)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROJECTIONS = r"(_proj|\.w\d)\.weight$"
AWQ = {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": 64, "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def words(codes, bits=4, nibbles=None, borrowing=False):
    """Along the last axis. Without `borrowing`, a negative code keeps to its own bits."""
    count = 32 // bits
    codes = torch.nn.functional.pad(codes if borrowing else codes % 2**bits, (0, -codes.shape[-1] % count))
    total = (codes.unflatten(-1, (-1, count))[..., list(nibbles or range(count))] * 2 ** torch.arange(0, 32, bits)).sum(
        -1
    )
    return ((total + 2**31) % 2**32 - 2**31).int()


def integers(weight, bits, size, symmetric, scattered=False, least=1, signs=False):
    """Unsigned codes, zero points, scales, each column's group, and the values."""
    (rows, columns), size = weight.shape, weight.shape[1] if size == -1 else size
    grid, group = (rows, -(-columns // size)), (torch.randperm if scattered else torch.arange)(columns) // size
    codes, scale = torch.randint(0, 2**bits, weight.shape), ((0.5 + torch.rand(grid)) * 0.06 / 2**bits).half()
    scale = scale * (torch.randint(0, 2, grid) * 2 - 1) if signs else scale
    zero = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(least, 2**bits, grid)
    return codes, zero, scale, group, (codes - zero[:, group]) * scale.float()[:, group]


def awq(size=64, symmetric=False):
    def encode(_, weight):
        codes, zero, scale, _, values = integers(weight, 4, size, symmetric, least=0)
        packed = {"qweight": words(codes.T, 4, INTERLEAVED), "qzeros": words(zero.T, 4, INTERLEAVED)}
        return packed | {"scales": scale.T}, values

    return encode


def gptq(bits=4, size=64, symmetric=True, less=1, indexed=True, **options):
    def encode(_, weight):
        codes, zero, scale, group, values = integers(weight, bits, size, symmetric, **options)
        parts = {
            "qweight": words(codes, bits).T,
            "qzeros": words(zero.T - less, bits, borrowing=True),
            "scales": scale.T,
        }
        return parts | ({"g_idx": group.int()} if indexed else {}), values

    return encode


def packed(scattered=False, symmetric=True):
    def encode(_, weight):
        codes, zero, scale, group, values = integers(weight, 4, 64, symmetric, scattered)
        parts = {"weight_packed": words(codes), "weight_scale": scale, "weight_shape": torch.tensor(weight.shape)}
        parts |= {} if symmetric else {"weight_zero_point": words(zero.T).T}
        return parts | ({"weight_g_idx": group.int()} if scattered else {}), values

    return encode


def compressed_config(targets=("Linear",), **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"targets": targets, "weights": weights}}}


def nf4(nested=True, storage=torch.uint8):
    def encode(_, weight):
        table, count = torch.tensor(ELEMENTS["nf4"].table), weight.numel() // 64
        codes, scale = torch.randint(0, 16, (weight.numel(),)), 0.03 + 0.03 * torch.rand(count)
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": list(weight.shape)}
        parts = {
            "weight": (codes[0::2] << 4 | codes[1::2]).to(torch.uint8).view(storage)[:, None],
            "weight.absmax": scale,
        }
        if nested:
            inner, outer, steps = torch.randint(0, 256, (count,)), 0.02 * torch.rand(-(-count // 256)), torch.randn(256)
            scale = steps[inner] * outer.repeat_interleave(256)[:count] + 0.05
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.05}
            parts |= {"weight.absmax": inner.byte(), "weight.nested_absmax": outer, "weight.nested_quant_map": steps}
        parts["weight.quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode())).byte()
        return parts | {"weight.quant_map": table}, (table[codes] * scale.repeat_interleave(64)).view(weight.shape)

    return encode


def fp8(by_row, flat=False, **more):
    def encode(_, weight):
        scale = (weight.abs().amax(1, keepdim=True) if by_row else weight.abs().max()) / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale.flatten() if flat else scale, **more}, codes.float() * scale

    return encode


def blocks(name="weight_scale_inv", dtype=torch.float32):
    def encode(_, weight):
        codes, scale, values = in_blocks(weight, dtype)
        return {"weight": codes, name: scale}, values

    return encode


def mx(bits, name="weight_scale", dtypes=(torch.uint8, torch.uint8)):
    def encode(_, weight):
        powers = torch.randint(117, 121, (len(weight), weight.shape[1] // 32))
        if bits == 8:
            values = (codes := torch.randn(weight.shape).mul(4).to(torch.float8_e4m3fn)).float()
        else:
            nibbles = torch.randint(0, 16, weight.shape)
            codes, values = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).byte().view(dtypes[0]), E2M1[nibbles]
        values = values * (2.0 ** (powers - 127)).repeat_interleave(32, 1)
        return {"weight": codes, name: powers.byte().view(dtypes[1])}, values

    return encode


def nvfp4(_, weight):
    nibbles, scale = torch.randint(0, 16, weight.shape), torch.randint(1, 9, (len(weight), weight.shape[1] // 16))
    parts = {"weight": (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).byte(), "weight_scale_2": torch.tensor(2.0**-9)}
    return parts | {"weight_scale": scale.to(torch.float8_e4m3fn)}, E2M1[nibbles] * scale.repeat_interleave(16, 1) / 512


def unquantized(_, weight):
    return {"weight": weight}, weight


def either(pattern, chosen, other):
    return lambda name, weight: (chosen if re.search(pattern, name) else other)(name, weight)


def one_by_one(encode, transposed=False, name="{module}.{expert}.{part}_proj"):
    """For the parameters of experts that the model holds fused."""

    def each(key, weight):
        module, _, own = key.rpartition(".")
        parts, stored, stack = own.removesuffix("_proj").split("_"), {}, []
        for expert, matrix in enumerate(weight.mT if transposed else weight):
            for part, half in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors, values = encode(stem := name.format(module=module, expert=expert, part=part), half)
                stored |= {f"{stem}.{suffix}": tensor for suffix, tensor in tensors.items()}
                stack.append(values)
        stack = torch.cat(stack).view(len(weight), -1, stack[0].shape[1])
        return stored, stack.mT if transposed else stack

    return each


def turned(encode, transposed=False, without=""):
    """Fused experts, quantized along K and stored as [E, K, N]."""

    def each(key, weight):
        found = [encode(key, matrix) for matrix in (weight.mT if transposed else weight)]
        stored = {name: torch.stack([parts[name] for parts, _ in found]) for name in found[0][0]}
        stored = {name: part.mT if part.ndim == 3 else part for name, part in stored.items()}
        values = torch.stack([values for _, values in found])
        names = {name: key if name == "weight" else f"{key}_{name.removeprefix(without)}" for name in stored}
        return {names[name]: part for name, part in stored.items()}, values.mT if transposed else values

    return each


def publish(folder, model, config, encode, pattern=PROJECTIONS, **settings):
    """Returns the float32 model that the checkpoint stands for."""
    model = small_model(model, torch.float32) if isinstance(model, str) else model
    model.save_pretrained(folder)
    plain, stored = tensors_of(folder), {}
    for key, weight in plain.items():
        if not re.search(pattern, key):
            stored[key] = weight
        elif key.endswith(".weight"):
            parts, plain[key] = encode(key.removesuffix(".weight"), weight)
            stored |= {key.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        else:
            parts, plain[key] = encode(key, weight)
            stored |= parts
    write(folder, plain)
    expected = type(model).from_pretrained(folder)
    for parameter in expected.parameters():
        parameter.data = parameter.data.clone()  # it is mapped from the file
    stored = {key: each.clone(memory_format=torch.contiguous_format) for key, each in stored.items()}
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    write(folder, **({"quantization_config": config} if config else {}), **settings)
    return expected


@torch.no_grad()
def assert_loads_as(folder, expected, **options):
    """The same bits in every weight, and so the same logits but for the order of sums."""
    model = load(folder, activations=False, **options)
    assert_same_logits(model, expected)
    held = [each for each in model.parameters() if isinstance(each, fb.nn.Weight)]
    assert held and all(each.nbytes < 1.3 * each.numel() for each in held)
    ours, theirs = fb.revert(model).state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not torch.equal(ours[key].cpu(), theirs[key])] == []


@torch.no_grad()
def assert_same_logits(model, expected):
    with fb.options(backend="reference" if model.device.type == "cpu" else "portable"):  # which compiles nothing
        found, wanted = (each(input_ids=TOKENS.to(each.device)).logits.cpu() for each in (model, expected))
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


def model_of(kind, auto=transformers.AutoModelForCausalLM, **settings):
    return auto.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
