"""transformers' masks, in memory that grows linearly wherever `attention` can express them so."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

from fewbits._compat import pytree

Tensor = torch.Tensor


class Rule(NamedTuple):
    """The arguments of `attention` that say which keys a query sees."""

    mask: Tensor | None = None
    causal: bool = False
    window: int | None = None
    lengths: Tensor | None = None


class Mask:
    """A rule that stands in for the additive [batch, 1, queries, keys] mask of `eager`.

    Some models slice or edit their mask, or add it to scores themselves. Any such use builds the tensor, and from
    then on that is the mask, since it may have been changed in place. It is no Tensor subclass, because Dynamo must
    both build it and take it as an input.
    """

    ndim = 4

    def __init__(self, rule: Rule, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._rule, self._shape, self.dtype, self.device = rule, shape, dtype, device
        self._tensor: Tensor | None = None

    def rule(self, batch: int, queries: int, keys: int) -> Rule:
        """For scores of this shape. If the mask was made for another, the tensor broadcasts or is refused."""
        positional = self._rule.causal or self._rule.lengths is not None
        if self._tensor is not None or (positional and self._shape != (batch, 1, queries, keys)):
            return Rule(self.tensor())
        return self._rule

    def tensor(self) -> Tensor:
        if self._tensor is None:
            (mask, causal, window, lengths), (_, _, queries, keys) = self._rule, self._shape
            columns = torch.arange(keys, device=self.device)
            used = keys if lengths is None else lengths[:, None, None, None]
            allowed = columns < used if mask is None else (columns < used) & mask
            if causal:
                own = used - queries + torch.arange(queries, device=self.device)[:, None]
                allowed = allowed & (columns <= own)
                if window is not None:
                    allowed = allowed & (columns > own - window)
            zeros = torch.zeros(self._shape, dtype=self.dtype, device=self.device)
            self._tensor = zeros.masked_fill_(~allowed, torch.finfo(self.dtype).min)
        return self._tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A model that is spread over devices moves its mask to each, which must not build it."""
        if self._tensor is not None or any(isinstance(each, Tensor) for each in args):
            return self.tensor().to(*args, **kwargs)
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype != self.dtype:
            return self.tensor().to(*args, **kwargs)
        if like.device == self.device:
            return self
        rule = pytree.tree_map_only(Tensor, lambda each: each.to(like.device), self._rule)
        return Mask(rule, self._shape, self.dtype, like.device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Mask, Mask.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _forward(name: str) -> None:
    setattr(Mask, name, lambda self, *args: getattr(self.tensor(), name)(*args))


for _name in ("getitem", "setitem", "len", "bool", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    _forward(f"__{_name}__")
for _name in ("add", "sub", "mul", "truediv", "and", "or"):
    for _side in ("", "r", "i"):
        _forward(f"__{_side}{_name}__")


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | Mask:
    """The function for `AttentionMaskInterface`. It never gives None, which would leave causality to be guessed."""
    if isinstance(attention_mask, Mask):  # `generate` made it ahead of the model
        return attention_mask
    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)
    window = _sliding_window(options)
    causal = mask_function is masking_utils.causal_mask_function or window is not None
    earlier = q_offset.expand(batch_size) if isinstance(q_offset, Tensor) else q_offset
    used: Any = earlier + (q_length - kv_offset)  # a new tensor, if any, since a static cache advances its own
    fits = isinstance(used, Tensor) or used <= kv_length
    if (causal and fits) or mask_function is masking_utils.bidirectional_mask_function:
        keys = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if keys is not None:
            keys = keys[:, None, None, kv_offset : kv_offset + kv_length].bool().contiguous()
        lengths = None
        if causal and isinstance(used, Tensor):
            lengths = used
        elif causal and used < kv_length:
            lengths = torch.full((batch_size,), used, device=device)
        return Mask(Rule(keys, causal, window, lengths), shape, dtype, device)

    arguments = (batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False, "device": device}
    if q_length > 1 or kv_length == 0:
        return masking_utils.eager_mask(*arguments, dtype=dtype, **options)
    keys = masking_utils.sdpa_mask(*arguments, **options).contiguous()
    lengths = (keys[:, 0, 0] * torch.arange(1, kv_length + 1, device=device)).amax(1)
    return Mask(Rule(keys, lengths=lengths), shape, dtype, device)


def _sliding_window(options: dict[str, Any]) -> int | None:
    """The size of the window, if the mask function is a causal sliding window and nothing more.

    The function is a closure, which Dynamo cannot look into. But transformers lets `sdpa` skip a causal mask only if
    nothing is laid over it, and then `local_size` is either a window or a chunk.
    """
    size, config = options.get("local_size"), options.get("config")
    if size is None or not options.get("allow_is_causal_skip") or size == getattr(config, "attention_chunk_size", None):
        return None
    return size if size == getattr(config, "sliding_window", None) else None
