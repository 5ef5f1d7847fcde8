"""fewbits in transformers. Importing this package registers `attn_implementation="fewbits"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from fewbits.integrations.transformers._attention import NAME as _NAME
from fewbits.integrations.transformers._attention import attend as _attend
from fewbits.integrations.transformers._cache import FP8Cache
from fewbits.integrations.transformers._masks import make_mask as _make_mask
from fewbits.integrations.transformers._quantizer import FewbitsConfig

__all__ = ["FP8Cache", "FewbitsConfig"]

AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _make_mask)  # without it, transformers drops the padding
