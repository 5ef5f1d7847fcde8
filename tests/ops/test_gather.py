"""The input of a layer whose groups are scattered."""

import pytest
import torch

from fewbits._ops.gather import gather_columns


@pytest.mark.parametrize(("rows", "k", "dtype"), [(3, 4224, torch.bfloat16), (1101, 96, torch.float32)])
def test_columns_are_reordered(device, rows, k, dtype):
    x, order = torch.randn(1, rows, k + 8, device=device).to(dtype)[..., :k], torch.randperm(k, device=device).int()
    assert torch.equal(gather_columns(x, order), x[..., order])
    assert gather_columns(x[:, :0], order).shape == (1, 0, k)


def test_each_choice_takes_the_order_of_its_expert(device):
    x, orders = torch.randn(200, 3, device=device).half().T, torch.rand(4, 200, device=device).argsort()
    experts = torch.tensor([[0, 3, 7], [2, -1, 1]], device=device).T
    wanted = [x[token, orders[expert]] for token, each in enumerate([[0, 2], [3, 0], [3, 1]]) for expert in each]
    assert torch.equal(gather_columns(x, orders, experts), torch.stack(wanted))
