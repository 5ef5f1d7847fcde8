"""The function that transformers' attention layers call."""

from typing import Any, NamedTuple

import torch

from fewbits._ops.attention import attention
from fewbits._qtensor import QTensor
from fewbits.integrations._attention.masks import Mask, Rule

Tensor = torch.Tensor
NAME, WITHOUT_SOFTCAP = "fewbits", "fewbits_as_sdpa"
# Each changes the result, so none may be ignored. The last two choose the keys of sparse attention.
_REFUSED = ("head_mask", "indices", "block_indices")


class CentredKeys(QTensor):
    """Keys less an offset that all of a head's share. That moves a row's scores alike, and leaves its softmax."""

    offset: Tensor  # [batch, heads, 1, size]

    @staticmethod
    def of(keys: QTensor, offset: Tensor) -> "CentredKeys":
        centred = object.__new__(CentredKeys)
        for name in ("data", "scale", "format", "zero_point", "global_scale", "_odd"):
            object.__setattr__(centred, name, getattr(keys, name))
        object.__setattr__(centred, "offset", offset)
        return centred

    def to(self, device: Any, *, non_blocking: bool = False) -> "CentredKeys":
        return CentredKeys.of(QTensor.to(self, device, non_blocking=non_blocking), self.offset.to(device))


class Excerpt(NamedTuple):
    """Some of the keys that a mask covers. They are in order, unless a single query may see all that are in use."""

    keys: QTensor
    end: Tensor  # []: how many tokens there have been
    start: Tensor | None  # []: the position of the first key, or None if position p is at p modulo their number
    covered: int  # how many keys the mask covers

    def to(self, device: torch.device) -> "Excerpt":
        """Layers that share another's keys call this."""
        start = None if self.start is None else self.start.to(device)
        return Excerpt(self.keys.to(device), self.end.to(device), start, self.covered)

    def narrow(self, rule: Rule) -> Rule:
        batch, _, count, _ = self.keys.shape
        mask = rule.mask
        if mask is not None and mask.shape[-1] > 1:
            slots, last = torch.arange(count, device=mask.device), self.end - 1
            positions = last - (last - slots) % count if self.start is None else self.start + slots
            mask = mask.index_select(-1, positions.clamp(min=0).minimum(last))  # those out of range are not in use
        used = self.end if self.start is None else self.end - self.start
        return Rule(mask, rule.causal, rule.window, used.expand(batch))


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Tensor | Mask | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The function for `AttentionInterface`. As in `eager`, windows and packed sequences come with the mask."""
    check_options(module, dropout, options)
    excerpt, key = (key, key.keys) if isinstance(key, Excerpt) else (None, key)
    batch, _, queries, _ = query.shape
    keys = key.shape[2] if excerpt is None else excerpt.covered
    if isinstance(attention_mask, Mask):
        rule = attention_mask.rule(batch, queries, keys)
    elif attention_mask is None and (getattr(module, "is_causal", False) if is_causal is None else is_causal):
        rule = _causal_as_in_sdpa(batch, queries, keys, query.device)
    else:
        rule = Rule(attention_mask)
    if position_bias is not None:
        rule = Rule(_biased(rule.mask, position_bias), rule.causal, rule.window, rule.lengths)
    if excerpt is not None:
        rule = excerpt.narrow(rule)
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (each.to(dtype) if isinstance(each, Tensor) else each for each in (query, key, value))
    sinks = sinks if s_aux is None else s_aux
    named: dict[str, Any] = {"mask": rule.mask, "causal": rule.causal, "lengths": rule.lengths, "window": rule.window}
    if isinstance(key, CentredKeys) and softcap is not None:
        raise ValueError("softcap is given to attention; with an FP8Cache the config must have attn_logit_softcapping")
    if isinstance(key, CentredKeys) and sinks is not None:
        return _with_sinks(query, key, value, sinks, scaling, named).transpose(1, 2), None
    return attention(query, key, value, scale=scaling, softcap=softcap, sinks=sinks, **named).transpose(1, 2), None


def _with_sinks(query: Tensor, key: CentredKeys, value: Any, sinks: Tensor, scale: float | None, named: Any) -> Tensor:
    """A sink's score does not move with the keys, so its share is found from the scores that they really have."""
    result, lse = attention(query, key, value, scale=scale, return_lse=True, to=torch.float32, **named)
    moved = (query.unflatten(1, (key.shape[1], -1)) * key.offset[:, :, None]).sum(-1).flatten(1, 2)
    lse = lse + moved * (query.shape[3] ** -0.5 if scale is None else scale)
    return (result * torch.sigmoid(lse - sinks[:, None]).nan_to_num()[..., None]).to(query.dtype)


def attend_without_softcap(*args: Any, softcap: float | None = None, **kwargs: Any) -> tuple[Tensor, None]:
    """What stands in for `sdpa`, which passes over a model's soft-capping."""
    return attend(*args, **kwargs)


def check_options(module: torch.nn.Module, dropout: float, options: dict[str, Any]) -> None:
    if dropout and module.training:
        raise ValueError(f'dropout is {dropout} in training; with attn_implementation="{NAME}" it must be 0')
    if options.get("output_attentions"):
        raise ValueError(f'output_attentions is True; attn_implementation must then be "eager", not "{NAME}"')
    for name in _REFUSED:
        if options.get(name) is not None:
            raise ValueError(f'{name} is given to attention; attn_implementation must then be "eager", not "{NAME}"')


def _causal_as_in_sdpa(batch: int, queries: int, keys: int, device: torch.device) -> Rule:
    """With no mask, a single query sees every key, and otherwise the first query is aligned with the first key."""
    if queries == 1:
        return Rule()
    if queries > keys:
        return Rule(torch.ones(queries, keys, dtype=torch.bool, device=device).tril())
    return Rule(causal=True, lengths=None if queries == keys else torch.full((batch,), queries, device=device))


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
