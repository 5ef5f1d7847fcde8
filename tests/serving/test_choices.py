"""What the plugin leaves to vLLM, what it refuses, and what it tells vLLM's cache."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from engines import LIMITS, layers_of, loaded, logged, model_of, written
from loaded_cases import FP8, write
from published_cases import GPTQ
from vllm import envs
from vllm.config import CompilationConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins

import fewbits as fb
from fewbits._source import IMPORTED
from fewbits.integrations._vllm import attention, choosing, launching
from fewbits.integrations._vllm.linear import LinearMethod

pytestmark = pytest.mark.usefixtures("reference")


def line_for(folder, **options):
    with logged() as lines:
        model = loaded(folder, **options)
    (line,) = lines
    return line, sum(isinstance(each.quant_method, LinearMethod) for each in layers_of(model))


def test_a_backend_that_is_asked_for_is_kept(tmp_path):
    written(tmp_path, "qwen3", "fp8_row", torch.bfloat16)
    assert line_for(tmp_path, linear_backend="torch", attention_backend="CPU_ATTN") == (
        "fewbits serves no layer. vLLM keeps 8 linear layers (the backend torch was asked for); "
        "2 attention layers (the backend CPU_ATTN was asked for).",
        0,
    )


def test_a_model_that_is_not_quantized_takes_only_our_attention(tmp_path):
    assert line_for(written(tmp_path, "qwen3")) == (
        "fewbits serves 2 attention layers (paged, auto cache). vLLM keeps 8 linear layers (not quantized).",
        0,
    )


def test_attention_is_kept_on_other_gpus_than_hopper(tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "backend_for", lambda _: "portable")
    line, ours = line_for(written(tmp_path, "qwen3", "int8"))
    assert ours == 8 and line.endswith("vLLM keeps 2 attention layers (fewbits' attention is tuned only for Hopper).")


def test_attention_is_kept_with_alibi(tmp_path):
    write(written(tmp_path, "qwen3"), alibi=True)
    assert "2 attention layers (fewbits' attention says: ALiBi not supported)" in line_for(tmp_path)[0]
    with pytest.raises(ValueError, match="has no ALiBi"):
        attention.Paged(2, 64, 1.0, 2, [0.5, 0.25], None, "auto")


def test_layers_that_a_checkpoint_leaves_are_left(tmp_path):
    model = fb.convert(
        model_of("qwen3", torch.bfloat16), fb.Recipe("fp8_128x128", "fp8_1x128", skip=["lm_head", "mlp"])
    )
    model.save_pretrained(tmp_path)
    line, ours = line_for(tmp_path)
    assert ours == 4 and line.endswith("vLLM keeps 4 linear layers (not quantized).")


def test_a_config_that_we_cannot_read_gives_the_reason(tmp_path, monkeypatch):
    config = SimpleNamespace(model=tmp_path, model_arch_config=SimpleNamespace(quantization_config=GPTQ | {"bits": 3}))
    monkeypatch.setattr(choosing, "get_current_vllm_config", lambda: SimpleNamespace(model_config=config))
    with pytest.raises(choosing.Declined, match=r"^bits is 3"):
        choosing.checkpoint_source(["q_proj"], {})
    config.model_arch_config.quantization_config = GPTQ | {"dynamic": {"k_proj": {"bits": 8}}}
    with pytest.raises(choosing.Declined, match="different formats"):
        choosing.checkpoint_source(["q_proj", "k_proj"], {})
    config.model_arch_config.quantization_config = FP8 | {"expert_dtype": "fp4"}
    with pytest.raises(choosing.Declined, match="another format"):
        choosing.checkpoint_source(["q_proj"], {})


def test_a_recipe_needs_a_checkpoint_that_is_not_quantized(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)fp8.*does not match.*fewbits_int8"):
        loaded(written(tmp_path, "qwen3", "fp8"), quantization="fewbits_int8")


def test_a_recipe_reaches_other_processes():
    config = choosing.recipe_config_class("int8")()
    config.packed_modules_mapping = {"both": ["one", "other"]}
    found = pickle.loads(pickle.dumps(config))
    assert type(found) is type(config) and found.packed_modules_mapping == config.packed_modules_mapping


def test_compiled_graphs_are_cached_apart_from_those_of_vllm_alone_and_of_other_releases():
    load_general_plugins()
    assert envs.compile_factors()["FEWBITS_VLLM"].startswith(IMPORTED)


def test_steps_with_prompts_get_cuda_graphs_unless_sizes_are_given(tmp_path):
    def sizes(**given):
        limits = LIMITS | {"max_num_batched_tokens": 8192, "max_num_seqs": 128, "compilation_config": given}
        config = EngineArgs(str(tmp_path), **limits).create_engine_config()
        own = config.compilation_config = CompilationConfig(cudagraph_mode="FULL_AND_PIECEWISE", **given)
        config._set_cudagraph_sizes()
        return own.prefill_cudagraph_capture_token_sizes, own.decode_cudagraph_capture_request_sizes

    written(tmp_path, "qwen3")
    prompts, decoding = sizes()
    assert prompts == launching.graph_sizes(4096) and (prompts[-1], decoding[-1]) == (4096, 128)
    assert sizes(max_prefill_cudagraph_capture_tokens=100)[0][-2:] == [96, 100]
    assert sizes(cudagraph_capture_sizes=[1, 8]) == ([1, 8], [1, 8])


def test_sinks_join_the_softmax_and_padding_is_not_written():
    q, k, v, sinks = *torch.randn(3, 6, 2, 64), torch.tensor([2.0, -1.0])
    impl, cache = attention.Paged(2, 64, 0.125, 2, None, None, "auto", sinks=sinks), torch.zeros(2, 2, 16, 128)
    layer = SimpleNamespace(_k_scale=None, _v_scale=None)
    impl.do_kv_cache_update(layer, k, v, cache, torch.tensor([16, 17, 18, 19, 20, -1]))
    table, starts, lengths = (torch.tensor(each, dtype=torch.int32) for each in ([[1], [0]], [0, 5, 5], [5, 0]))
    found = impl.forward(layer, q, k, v, cache, attention.Requests(table, starts, lengths, True, 6), q * torch.nan)
    scores = torch.einsum("qhd,khd->hqk", q[:5], k[:5]) / 8 + torch.full((5, 5), -torch.inf).triu(1)
    weights = torch.cat([scores, sinks.view(2, 1, 1).expand(2, 5, 1)], 2).softmax(2)[..., :5]
    torch.testing.assert_close(found[:5], torch.einsum("hqk,khd->qhd", weights, v[:5]))
    assert cache.count_nonzero() == 5 * 2 * 128 and not found[5].any()
