import pytest
import torch

import nbxtune
from nbxtune.kernels.gemm import DEFAULT, gemm, torch_gemm

SMALL_TILES = DEFAULT | {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 32, "num_warps": 4}


def operands(M, N, K, device, dtype=torch.float16):
    torch.manual_seed(0)
    return torch.randn(M, K, device=device, dtype=dtype), torch.randn(N, K, device=device, dtype=dtype)


def assert_is_product(c, a, b):
    exact = torch_gemm(a.double(), b.double())
    assert c.dtype == a.dtype
    rounding = torch.finfo(c.dtype).eps
    torch.testing.assert_close(c.double(), exact, rtol=rounding, atol=rounding * exact.abs().mean().item())


@pytest.mark.parametrize(
    ("M", "N", "K", "changes"),
    [
        pytest.param(1, 64, 64, {}, id="one row"),
        pytest.param(19, 37, 45, {}, id="ragged"),
        pytest.param(70, 64, 32, {"GROUP_M": 2}, id="short last group"),
        pytest.param(19, 37, 150, {"SPLIT_K": 3}, id="uneven splits"),
        pytest.param(5, 32, 40, {"SPLIT_K": 4}, id="more splits than steps"),
    ],
)
def test_matches_the_reference(device, M, N, K, changes):
    a, b = operands(M, N, K, device)
    assert_is_product(gemm(a, b, SMALL_TILES | changes), a, b)


def test_takes_any_strides(device):
    a, b = operands(20, 24, 80, device)
    a, b = a[:, ::2], b[:, :40].T.contiguous().T
    assert_is_product(gemm(a, b, SMALL_TILES), a, b)


@pytest.mark.parametrize(("M", "N", "K"), [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_operands_give_what_torch_gives(device, M, N, K):
    a, b = operands(M, N, K, device)
    assert torch.equal(gemm(a, b, SMALL_TILES | {"SPLIT_K": 2}), torch_gemm(a, b))


def test_looks_up_its_key_when_given_no_config(device, monkeypatch):
    asked = []
    monkeypatch.setattr(nbxtune, "lookup", lambda name, **key: asked.append((name, key)) or SMALL_TILES)
    a, b = operands(3, 8, 16, device)
    assert_is_product(gemm(a, b), a, b)
    assert asked == [("gemm/gemm", {"dtype": torch.float16, "default": DEFAULT, "M": 3, "N": 8, "K": 16})]


def test_rejects_bad_arguments(device):
    a, b = operands(4, 4, 8, device)
    with pytest.raises(ValueError, match=r"\[4, 8\] and \[8, 4\]"):
        gemm(a, b.T)
    with pytest.raises(ValueError, match="fp16"):
        gemm(a.float(), b.float())
    with pytest.raises(ValueError, match="one device"):
        gemm(a, b.to("meta"))
    with pytest.raises(ValueError, match="SPLIT_K"):
        gemm(a, b, DEFAULT | {"SPLIT_K": 0})


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "splits"), [(torch.bfloat16, 1), (torch.float16, 8)])
def test_pipelined_tiles_on_the_card(dtype, splits):
    a, b = operands(1000, 256, 7168, "cuda", dtype)
    assert_is_product(gemm(a, b, DEFAULT | {"SPLIT_K": splits}), a, b)


@pytest.mark.gpu
def test_rows_past_two_billion_elements():
    a, b = operands(2**19 + 64, 16, 4096, "cuda")
    assert_is_product(gemm(a, b, DEFAULT)[-128:], a[-128:], b)
