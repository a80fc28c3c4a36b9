import pytest
import torch

import nbxtune
from nbxtune.kernels.bmm import PRECISIONS, baddbmm, baseline, bmm, reference

pytestmark = pytest.mark.triton

HALF, SINGLE = torch.float16, torch.float32
DTYPES = [HALF, SINGLE, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture
def normal(device):
    torch.manual_seed(0)
    return lambda *shape, dtype=SINGLE: torch.randn(shape, dtype=dtype, device=device)


def assert_products(out, *operands, at_best=1e-4, **scales):
    exact = reference(*(each.double() for each in operands), **scales)
    tolerance = max(2 * torch.finfo(out.dtype).eps, at_best)
    torch.testing.assert_close(out.double(), exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("K", [24, 64], ids=["masked", "even"])
def test_both_loops(normal, dtype, K):
    a, b = normal(3, 70, K, dtype=dtype), normal(3, 24, K, dtype=dtype).mT
    out = bmm(a, b)
    assert out.dtype == dtype
    assert_products(out, a, b)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dtypes", [(SINGLE, SINGLE), (SINGLE, HALF), (HALF, SINGLE)])
def test_precisions_and_mixed_operands(normal, dtypes, precision):
    a, b = normal(2, 9, 40, dtype=dtypes[0]), normal(2, 40, 11, dtype=dtypes[1])
    for product in (bmm, baseline):
        out = product(a, b, precision=precision)
        assert out.dtype == SINGLE
        assert_products(out, a, b, at_best=3e-2 if precision == "tf32" else 1e-4)
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize(("setting", "value"), [("fp32_precision", "tf32"), ("allow_tf32", True)])
def test_the_baseline_keeps_either_of_torchs_tf32_settings(normal, setting, value, precision):
    a, b = normal(2, 5, 6, dtype=SINGLE), normal(2, 6, 7, dtype=SINGLE)
    settings = torch.backends.cuda.matmul
    setattr(settings, setting, value)
    try:
        product = baseline(a, b, precision=precision)
        assert getattr(settings, setting) == value
    finally:
        settings.allow_tf32 = False
    assert_products(product, a, b, at_best=3e-2 if precision == "tf32" else 1e-4)


@pytest.mark.parametrize("bias_shape", [(7,), (5, 7), (3, 1, 7), (3, 5, 1), (3, 5, 7)])
def test_a_broadcast_bias_and_scales(normal, bias_shape):
    a, b, bias = normal(3, 5, 6), normal(3, 6, 7), normal(*bias_shape)
    assert_products(baddbmm(bias, a, b, alpha=0.25, beta=-3), a, b, bias, alpha=0.25, beta=-3)


def test_a_beta_of_zero_ignores_nan_in_the_bias(normal):
    a, b = normal(2, 5, 6), normal(2, 6, 7)
    assert_products(baddbmm(normal(7).fill_(torch.nan), a, b, beta=0), a, b)


def test_an_expanded_batch_and_no_unit_stride(normal):
    a, b = normal(1, 5, 6).expand(3, 5, 6), normal(3, 12, 14)[:, ::2, ::2]
    assert_products(bmm(a, b), a, b)


def test_an_empty_batch(normal):
    assert bmm(normal(0, 2, 3), normal(0, 3, 4)).shape == (0, 2, 4)


@pytest.mark.parametrize(
    ("dtypes", "precision", "kernels"),
    [
        ((HALF, HALF), "tf32", {"bmm/half": None, "sr/attention_values": None}),
        ((SINGLE, SINGLE), "tf32x3", {"bmm/fp32": "tf32x3"}),
        ((SINGLE, SINGLE), "tf32", {"bmm/tf32": "tf32"}),
        ((SINGLE, HALF), "ieee", {"bmm/mixed": "ieee"}),
    ],
)
def test_the_precision_is_part_of_an_fp32_key(normal, monkeypatch, dtypes, precision, kernels):
    asked = {}

    def lookup(kernel, *, default, precision=None, **shape):
        asked[kernel] = precision
        return default

    monkeypatch.setattr(nbxtune, "lookup", lookup)
    bmm(normal(1, 2, 3, dtype=dtypes[0]), normal(1, 3, 4, dtype=dtypes[1]), precision=precision)
    assert asked == kernels


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.zeros(3, 4)}, "a must be 3-dimensional"),
        ({"b": torch.zeros(1, 4, 5)}, "cannot multiply"),
        ({"b": torch.zeros(2, 4, 5).bfloat16()}, "must include float32"),
        ({"b": torch.zeros(2, 4, 5).double()}, "not torch.float64"),
        ({"precision": "fast"}, "precision must be one of"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        bmm(**{"a": torch.zeros(2, 3, 4).half(), "b": torch.zeros(2, 4, 5).half(), **change})


@pytest.mark.gpu
def test_a_batch_past_65535_with_offsets_past_2_to_the_31(normal):
    a, b, bias = (normal(2**19 + 100, 64, 64, dtype=HALF) for _ in range(3))
    assert_products(baddbmm(bias, a, b)[-3:], a[-3:], b[-3:], bias[-3:])
