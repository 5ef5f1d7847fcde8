"""Importing this registers our attention with transformers, and changes nothing else in it."""

import transformers

from fewbits.integrations._attention.function import NAME, WITHOUT_SOFTCAP, attend, attend_without_softcap
from fewbits.integrations._attention.masks import make_mask

for _name, _function in ((NAME, attend), (WITHOUT_SOFTCAP, attend_without_softcap)):
    transformers.AttentionInterface.register(_name, _function)
    transformers.AttentionMaskInterface.register(_name, make_mask)  # or the padding would be dropped
