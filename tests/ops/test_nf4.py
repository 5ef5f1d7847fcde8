"""NF4, whose elements are a table."""

import pytest
import torch
from gemm_check import assert_product
from tensors import varied

import fewbits as fb
from fewbits._formats import ELEMENTS, NF4_BOUNDS, unpack

TABLE = torch.tensor(ELEMENTS["nf4"].table)


def test_a_value_takes_the_nearest_code_and_a_tie_the_lower(device):
    bounds = torch.tensor(NF4_BOUNDS)
    x = torch.cat([TABLE, bounds, bounds.nextafter(torch.tensor(2.0)), torch.tensor([-9, 9, torch.nan, -torch.nan])])
    q = fb.quantize(x.to(device), "nf4[tensor]", scale=1.0)
    codes = [*range(16), *range(15), *range(1, 16), 0, 15, 7, 7]
    assert unpack(q.data, len(x)).tolist() == codes and torch.equal(fb.dequantize(q).cpu(), TABLE[codes])


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.bfloat16), (20, torch.float32)])
def test_a_product(device, rows, dtype):
    """A GPU's instruction takes the table in the dtype of x."""
    x, w = varied(rows, 192, device=device).to(dtype), fb.quantize(varied(24, 192, device=device), "nf4[1,64]")
    table = TABLE.to(device, dtype if x.is_cuda else torch.float32)
    values = table.double()[unpack(w.data, 192).long()] * w.scale.repeat_interleave(64, 1)
    assert_product(fb.gemm(x, w, to=torch.float32), x, values)
