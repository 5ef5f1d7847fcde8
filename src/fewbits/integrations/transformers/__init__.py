"""fewbits in transformers.

Importing this package registers `attn_implementation="fewbits"`, also for continuous batching, and has
`from_pretrained` load quantized checkpoints onto `fewbits.nn` layers.
"""

try:
    import transformers as _transformers  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError("this needs transformers: pip install 'fewbits[models]'", name=_error.name) from _error

from fewbits.integrations._attention import batching as _batching
from fewbits.integrations.transformers import _pretrained
from fewbits.integrations.transformers._cache_layers import FP8Cache
from fewbits.integrations.transformers._quantizer import FewbitsConfig

__all__ = ["FP8Cache", "FewbitsConfig"]

_batching.install()
_pretrained.install()
