import pytest
import torch

import nbxtune
from nbxtune.kernels import _product
from nbxtune.kernels.matmul import addmm, matmul, reference

pytestmark = pytest.mark.triton

DTYPES = [torch.float16, torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture
def normal(device):
    torch.manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, dtype=dtype, device=device)


def assert_product(out, *operands, **scales):
    exact = reference(*(each.double() for each in operands), **scales)
    tolerance = max(2 * torch.finfo(out.dtype).eps, 1e-4)
    assert out.dtype == operands[0].dtype
    torch.testing.assert_close(out.double(), exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("M", "N", "K"), [(1, 1, 1), (64, 64, 64), (70, 67, 33), (5, 24, 24)])
def test_sizes(normal, dtype, M, N, K):
    a, b = normal(M, K, dtype=dtype), normal(K, N, dtype=dtype)
    assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize("M", [24, 21])
@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_slices_surrounded_by_nan(normal, M, transpose_a, transpose_b):
    a, b = (normal(56, 56, dtype=torch.float16).fill_(torch.nan) for _ in range(2))
    a = (a.T if transpose_a else a)[8 : 8 + M, 8:48].normal_()
    b = (b.T if transpose_b else b)[8:48, 8:32].normal_()
    assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize("bias_shape", [(), (9,), (7, 1), (7, 9)])
def test_a_broadcast_bias_and_scales(normal, bias_shape):
    a, b, bias = normal(7, 5), normal(5, 9), normal(*bias_shape)
    assert_product(addmm(bias, a, b, alpha=-2, beta=0.5), a, b, bias, alpha=-2, beta=0.5)


def test_a_stored_config_covers_a_ragged_last_band_of_tiles(normal, monkeypatch):
    def lookup(kernel, *, dtype, default, **shape):
        assert (kernel, shape) == ("sr/linear", {"M": 170, "N": 20, "K": 8})
        return {**default, "BLOCK_M": 16, "BLOCK_N": 16, "BLOCK_K": 16}

    monkeypatch.setattr(nbxtune, "lookup", lookup)
    a, b = normal(170, 8), normal(8, 20)
    assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize(("M", "N", "K"), [(70, 9, 40), (1, 1, 1)])
def test_64_bit_indices_give_the_same_result(normal, monkeypatch, M, N, K):
    monkeypatch.setattr(_product, "needs_int64", lambda *tensors: True)
    a, b, bias = normal(M, K), normal(K, N), normal(M, N)
    assert_product(addmm(bias, a, b), a, b, bias)


@pytest.mark.parametrize(("M", "N", "K"), [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_operands(normal, M, N, K):
    a, b, bias = normal(M, K), normal(K, N), normal(N)
    assert_product(addmm(bias, a, b, beta=2), a, b, bias, beta=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.zeros(3)}, "a must be 2-dimensional"),
        ({"b": torch.zeros(4, 4)}, "cannot multiply"),
        ({"b": torch.zeros(3, 4).half()}, "b must be torch.float32"),
        ({"b": torch.zeros(3, 4, device="meta")}, "on meta"),
        ({"bias": torch.zeros(3)}, "does not broadcast"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        addmm(**{"bias": torch.zeros(4), "a": torch.zeros(2, 3), "b": torch.zeros(3, 4), **change})


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_past_2_to_the_31(normal, transposed):
    M = 2**25 + 2**20
    a = normal(64, M, dtype=torch.float16).T if transposed else normal(M, 64, dtype=torch.float16)
    b = normal(64, 64, dtype=torch.float16)
    assert_product(matmul(a, b)[-100:], a[-100:], b)
