"""Continuous batching with models that stray from Llama, and an `FP8Cache` with a checkpoint's scales."""

import pytest
import torch
import transformers

import fewbits as fb
from fewbits.integrations._attention.batching import attend_batch
from fewbits.integrations._attention.function import attend
from fewbits.integrations.transformers import FP8Cache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # 5.17 has no other name for it

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
CONFIGS = {
    "llama": {},
    "diffllama": {},  # rearranges the values that it has cached
    "doge": {},  # makes a mask of its own
    # These two give their window only to the mask.
    "phimoe": {"sliding_window": 6, "num_local_experts": 2},
    "qwen2_moe": {"sliding_window": 6, "use_sliding_window": True, "num_experts": 4, "moe_intermediate_size": 8},
    "deepseek_v3": {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
}
GREEDY = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def build(name, implementation="fewbits"):
    config = transformers.AutoConfig.for_model(name, pad_token_id=0, **SIZES | HEADS | CONFIGS[name])
    with torch.random.fork_rng(devices=[]):  # so that twins have the same weights
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


def small_pages():
    fields = transformers.ContinuousBatchingConfig.__dataclass_fields__
    page = {"page_size" if "page_size" in fields else "block_size": 8}
    return transformers.ContinuousBatchingConfig(**page, num_blocks=32, max_batch_tokens=24, return_logprobs=True)


def assert_close(found, expected):
    """In float32 the two differ by the order of sums: 2^-24 for each of some two thousand operations in a chain."""
    torch.testing.assert_close(found, expected, rtol=0, atol=2**-13 * expected.abs().max().item())


@pytest.mark.parametrize("name", ["llama", "qwen2_moe", "phimoe", "diffllama"])
def test_a_batch_with_a_shared_prefix_has_the_probabilities_of_eager(name):
    ours, eager, prefix = build(name), build(name, "eager"), torch.randint(3, 64, (19,)).tolist()
    prompts = [prefix + torch.randint(3, 64, (length,)).tolist() for length in (3, 12, 0)]
    results = ours.generate_batch(prompts, GREEDY, small_pages(), progress_bar=False)
    for prompt, result in zip(prompts, results.values(), strict=True):
        tokens = torch.tensor([prompt + result.generated_tokens])
        logprobs = eager(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        assert_close(torch.tensor(result.logprobs), logprobs[range(4), result.generated_tokens])


def test_a_mask_of_the_models_own_is_refused_in_a_batch():
    (result,) = build("doge").generate_batch([[3, 4, 5]], GREEDY, small_pages(), progress_bar=False).values()
    assert "a mask is given to attention" in result.error


def test_a_model_is_called_as_usual_while_a_manager_runs():
    ours, eager, tokens = build("phimoe"), build("phimoe", "eager"), torch.randint(3, 64, (1, 20))
    packed = {"position_ids": torch.arange(20)[None] % 13, "use_cache": False}
    with ours.continuous_batching_context_manager(GREEDY, continuous_batching_config=small_pages()):
        cache = transformers.DynamicCache(config=ours.config)
        in_pieces = torch.cat([ours(piece, past_key_values=cache).logits for piece in tokens.split(12, 1)], 1)
        assert_close(in_pieces, eager(tokens).logits)
        assert_close(ours(tokens, **packed).logits, eager(tokens, **packed).logits)


def test_the_packed_images_of_a_vision_tower_are_not_causal():
    (q, k, v), bounds = torch.randn(3, 1, 2, 25, 16), torch.tensor([0, 18, 25])
    found, _ = attend_batch(None, q, k, v, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, max_length_k=18, is_causal=False)
    images = zip(*[each.split(18, 2) for each in (q, k, v)], strict=True)
    expected = [torch.nn.functional.scaled_dot_product_attention(*each) for each in images]
    assert_close(found.transpose(1, 2), torch.cat(expected, 2))


@pytest.mark.parametrize("capacity", [None, 32])
def test_keys_are_centred_under_a_checkpoints_scales_and_do_not_saturate(real_device, capacity):
    config, (q, k, v) = build("llama").config, torch.randn(3, 1, 2, 30, 64, device=real_device)

    def through_cache(keys):
        config.fewbits_cache_scales = {"0": [each.abs().max().item() / 448 for each in (keys, v)]}
        cache = FP8Cache(config, capacity)
        cache.update(keys[:, :, :12], v[:, :, :12], 0)
        return cache.update(keys[:, :, 12:], v[:, :, 12:], 0)

    def error(keys):
        found, _ = attend(None, q, *through_cache(keys), is_causal=True)
        return (found.transpose(1, 2) - fb.attention(q, keys, v, causal=True)).norm()

    biased = k + 200 * (torch.arange(64, device=real_device) % 32 == 3)
    assert error(biased) < 1.5 * error(k)
    biased[:, :, 12:] *= -1  # as RoPE turns a bias, in time
    keys, _ = through_cache(biased)
    centred = biased - keys.offset
    assert ((fb.dequantize(keys)[:, :, :30] - centred).abs() <= 2**-4 * centred.abs() + 2**-10 * keys.scale.max()).all()


def test_latent_vectors_do_not_take_the_scales_of_keys_and_values():
    config, new = build("deepseek_v3").config, torch.randn(2, 1, 1, 5, 8)
    config.fewbits_cache_scales = {"0": [1e-4, 1e-4]}
    for held, given in zip(FP8Cache(config).update(*new, 0), new, strict=True):
        assert torch.equal(held, fb.dequantize(fb.quantize(given, "fp8_row")))
