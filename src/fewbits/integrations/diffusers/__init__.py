"""fewbits in diffusers. Importing this package lets `from_pretrained` quantize a model, and load one that was saved."""

try:
    import diffusers as _diffusers  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError("this needs diffusers: pip install diffusers accelerate", name=_error.name) from _error

from fewbits.integrations.diffusers import _quantizer
from fewbits.integrations.diffusers._quantizer import FewbitsConfig

__all__ = ["FewbitsConfig"]

_quantizer.register()
