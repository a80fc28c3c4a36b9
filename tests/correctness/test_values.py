"""Varied values change a call's data, and keep whatever gives the other inputs their meaning."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nbxtune.correctness.bitwise import same_bits
from nbxtune.correctness.values import KINDS, VariedValues

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn]


def each_kind(tensors, **options):
    """Yields each kind with the tensors as it leaves them, and checks that they can then be put back."""
    targets = {name: tensor.clone() for name, tensor in tensors.items()}
    values = VariedValues(tensors, **options)
    for kind in values.kinds():
        values.write(targets, kind)
        yield kind, targets
    values.write(targets, None)
    assert all(same_bits(targets[name], tensor) for name, tensor in tensors.items())


@settings(max_examples=20)
@given(
    st.sampled_from(FLOATS),
    st.lists(st.integers(1, 5), max_size=2),
    st.integers(16, 70),
    st.sampled_from([0.05, 1, 40]),
)
def test_data_changes_and_stays_finite_while_indices_masks_and_gates_stay(dtype, outer, length, scale):
    torch.manual_seed(length)
    kept = {
        "order": torch.randperm(length),
        "experts": torch.randint(-1, 8, [length], dtype=torch.int8).clamp(min=-1),
        "positions": torch.arange(length).float(),
        "mask": torch.rand(length) < 0.5,
        "log_gate": -torch.rand(length) - 0.1,
    }
    x = (torch.randn(*outer, length) * scale).to(dtype)
    kinds = []
    for kind, varied in each_kind({"x": x, **kept}):
        kinds.append(kind)
        assert not same_bits(varied["x"], x) and varied["x"].double().isfinite().all()
        assert all(same_bits(varied[name], tensor) for name, tensor in kept.items())
    assert kinds == [kind for kind in KINDS if not (kind.of_scales or kind.every_other)]


def test_one_kind_makes_every_score_of_an_attention_very_negative():
    tensors = {"q": torch.randn(5, 16), "k": torch.randn(9, 16), "v": torch.randn(9, 16)}
    assert any((varied["q"] @ varied["k"].T < -1000).all() for _, varied in each_kind(tensors))


@pytest.mark.parametrize("sign", [1, -1])
def test_data_of_one_sign_keeps_it(sign):
    for _, varied in each_kind({"x": sign * (torch.rand(8, 8) + 0.1)}):
        assert (sign * varied["x"] >= 0).all()


@pytest.mark.parametrize("filler", [0.0, -torch.inf])
def test_a_triangle_stays_one(filler):
    above = torch.ones(8, 8).triu(1).bool()
    for _, varied in each_kind({"x": torch.randn(8, 8).masked_fill(above, filler)}):
        assert (varied["x"][above] == filler).all() and varied["x"][~above].isfinite().all()


def test_random_integers_stay_in_their_range():
    x = torch.randint(-20, 50, [500], dtype=torch.int32)
    extremes = [varied["x"].aminmax() for _, varied in each_kind({"x": x}, random_integers=True)]
    assert extremes and all(x.min() <= low and high <= x.max() for low, high in extremes)


def test_the_scales_of_fp8_data_are_varied_and_stay_positive():
    tensors = {"x": torch.randn(64).to(torch.float8_e4m3fn), "scale": torch.ones(4)}
    scales = [varied["scale"].clone() for kind, varied in each_kind(tensors) if kind.of_scales]
    assert len(scales) == 3 and all((scale > 0).all() and (scale != 1).all() for scale in scales)
