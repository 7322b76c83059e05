"""The matmul of the experts and the head, in each of the CPU's libraries."""

import pytest
import torch

from nexa_ds.model import matmul as module
from nexa_ds.model.matmul import add_matmul_, matmul, wide_matrix


@pytest.mark.parametrize("rows", [1, 33, 200])
@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_onednn_gives_the_product_in_full_precision_for_every_layout(monkeypatch, layout, rows):
    monkeypatch.setattr(module, "_mkl_is_slow", lambda: True)
    monkeypatch.setattr(module, "_LEAST_WORK", 1)
    torch.manual_seed(0)
    left, right = (
        torch.randn(shape) if letter == "N" else torch.randn(shape[::-1]).T
        for letter, shape in zip(layout, [(rows, 70), (70, 50)], strict=True)
    )
    exact, space = (left.double() @ right.double()).float(), torch.zeros(rows + 1, 50)
    monkeypatch.setattr(torch, "mm", None)
    matmul(left, right, space[:rows])
    add_matmul_(space[:rows], left, right)
    torch.testing.assert_close(space[:rows], 2 * exact, atol=5e-5, rtol=0)
    assert not space[rows].any()


@pytest.mark.parametrize("columns", [50, 1024, 2500])
def test_mkl_gives_a_wide_product_by_panels_into_spaced_rows(monkeypatch, columns):
    monkeypatch.setattr(module, "_mkl_is_slow", lambda: False)
    torch.manual_seed(0)
    left, right = torch.randn(33, 70), torch.randn(columns, 70).T
    out = wide_matrix(left, 33, columns).fill_(torch.nan)
    assert matmul(left, right, out) is out and out.stride(0) > columns
    torch.testing.assert_close(out, (left.double() @ right.double()).float(), atol=5e-5, rtol=0)
    assert wide_matrix(left.bfloat16(), 33, columns).is_contiguous()
