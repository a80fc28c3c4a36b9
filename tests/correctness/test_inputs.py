"""Declared inputs are built with the shape and the layout that the campaign gives."""

import pytest
import torch

from nbxtune.correctness.inputs import make_declared
from nbxtune.model.spec import TensorInput

IS_LAID_OUT = {
    "contiguous": lambda x: x.is_contiguous(),
    "transposed": lambda x: x.mT.is_contiguous(),
    "channels_last": lambda x: x.movedim(1, -1).is_contiguous(),
}
RANKS = {"contiguous": range(7), "transposed": range(2, 7), "channels_last": (4, 5)}


@pytest.mark.parametrize(("layout", "rank"), [(layout, rank) for layout in RANKS for rank in RANKS[layout]])
def test_every_layout_keeps_every_dimension(layout, rank):
    shape = tuple(range(2, 2 + rank))
    (made,) = make_declared({"x": TensorInput(shape, "fp32", layout=layout)}, torch.device("cpu")).values()
    assert made.shape == shape and IS_LAID_OUT[layout](made)


@pytest.mark.parametrize("bounds", [(0, 10), (0, 2**31), (2**31, 2**40), (-(2**40), -(2**31))])
def test_floats_take_whole_numbers_between_any_bounds_that_a_campaign_accepts(bounds):
    (made,) = make_declared(
        {"x": TensorInput((64,), "fp64", "randint", bounds)}, torch.device("cpu")
    ).values()
    assert made.dtype == torch.float64 and bounds[0] <= made.min() < made.max() < bounds[1]
