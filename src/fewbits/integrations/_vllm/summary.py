"""The line in vLLM's log that says which layers are ours, and why the others are not."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from fewbits.integrations._vllm.attention import Latent, Paged
from fewbits.integrations._vllm.choosing import UNQUANTIZED
from fewbits.integrations._vllm.linear import Loading
from fewbits.integrations._vllm.sources import for_a_batch
from fewbits.nn._recipes import describe


def summary(model: Any, attention_reasons: Iterable[str]) -> str:
    """A layer that was declined has its reason. Attention is declined before there is a layer to hold one."""
    ours, theirs = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for layer in model.modules():
        if isinstance(layer, LinearBase | RoutedExperts):
            kind = "linear layer" if isinstance(layer, LinearBase) else "expert layer"
            if isinstance(method := layer.quant_method, Loading):
                ours[kind, describe(*for_a_batch(method.source.meant)[:2])] += 1
            else:
                theirs[kind, getattr(layer, "fewbits_declined", UNQUANTIZED)] += 1
        elif isinstance(layer, Attention | MLAAttention):
            if isinstance(layer.impl, Paged | Latent):
                how = "MLA" if isinstance(layer.impl, Latent) else "paged"
                ours["attention layer", f"{how}, {layer.kv_cache_dtype} cache"] += 1
            else:
                theirs["attention layer", " or ".join(attention_reasons) or "the model names its backend"] += 1
    served = "; ".join(f"{_counted(count, kind)} ({how})" for (kind, how), count in ours.items())
    kept = "; ".join(f"{_counted(count, kind)} ({why})" for (kind, why), count in theirs.items())
    return f"fewbits serves {served or 'no layer'}." + (kept and f" vLLM keeps {kept}.")


def _counted(count: int, kind: str) -> str:
    return f"{count} {kind}{'s' * (count > 1)}"
