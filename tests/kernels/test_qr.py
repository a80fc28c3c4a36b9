import math

import pytest
import torch

import nbxtune
from nbxtune.kernels.qr import DEFAULT, MAX_ROWS, qr, torch_qr
from nbxtune.kernels.qr_check import mixed_rank_batch, qr_deviation

SMALL_TILES = DEFAULT | {"BLOCK_COLS": 16, "BLOCK_ROWS": 32}
TOLERANCE = 5e-5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("m", "n", "panel"), [(1, 1, 16), (37, 37, 16), (40, 35, 32), (70, 20, 16), (19, 40, 16), (5, 9, 16)]
)
def test_packs_its_result_as_geqrf_does(device, m, n, panel):
    a = torch.randn(1, m, n, device=device)
    before = a.clone()
    result = qr(a, SMALL_TILES | {"PANEL": panel})
    torch.testing.assert_close(result, torch_qr(a), rtol=1e-4, atol=1e-4)
    assert torch.equal(a, before)


def test_factors_rank_deficient_matrices(device):
    inputs = mixed_rank_batch(4, 20, 20, torch.float32, device)
    assert torch.linalg.matrix_rank(inputs["a"].cpu()).tolist() == [20, 12, 20, 1]
    assert qr_deviation(inputs, qr(**inputs, config=SMALL_TILES)) < TOLERANCE


@pytest.mark.parametrize("scale", [0.0, 1e-25, 1e25])
def test_factors_values_whose_squares_leave_fp32(device, scale):
    a = scale * torch.randn(1, 6, 6, device=device)
    assert qr_deviation({"a": a}, qr(a, SMALL_TILES)) < TOLERANCE


def test_leaves_a_column_major_input_alone(device):
    a = torch.randn(1, 4, 4, device=device).mT
    before = a.clone()
    assert qr_deviation({"a": before}, qr(a, SMALL_TILES)) < TOLERANCE
    assert torch.equal(a, before)


def test_looks_up_its_key_when_given_no_config(device, monkeypatch):
    asked = []
    monkeypatch.setattr(nbxtune, "lookup", lambda name, **key: asked.append((name, key)) or SMALL_TILES)
    qr(torch.randn(1, 3, 2, device=device))
    assert asked == [("qr/qr", {"dtype": torch.float32, "default": DEFAULT, "batch": 1, "m": 3, "n": 2})]


def test_rejects_bad_arguments():
    with pytest.raises(ValueError, match="batch"):
        qr(torch.zeros(4, 4))
    with pytest.raises(ValueError, match="fp32"):
        qr(torch.zeros(1, 4, 4).half())
    with pytest.raises(ValueError, match=f"at most {MAX_ROWS} rows"):
        qr(torch.zeros(1, MAX_ROWS + 1, 1))
    with pytest.raises(ValueError, match="PANEL"):
        qr(torch.zeros(1, 4, 4), DEFAULT | {"PANEL": 8})


@pytest.mark.parametrize(("m", "n"), [(150, 150), (150, 40), (40, 150)])
def test_the_check_passes_geqrf(m, n):
    inputs = mixed_rank_batch(4, m, n, torch.float64, "cpu")
    assert qr_deviation(inputs, torch_qr(**inputs)) < 1e-13


@pytest.mark.parametrize("error", [1e-2, math.nan, math.inf])
@pytest.mark.parametrize("where", ["R", "V", "tau"])
def test_the_check_fails_one_wrong_element(where, error):
    inputs = mixed_rank_batch(4, 150, 150, torch.float32, "cpu")
    packed, taus = torch_qr(**inputs)
    {"R": packed[2, 3], "V": packed[2, 149], "tau": taus[2]}[where][140] += error
    assert not qr_deviation(inputs, (packed, taus)) <= TOLERANCE


def test_the_check_fails_a_q_that_fits_but_is_not_orthogonal():
    a = torch.zeros(1, 4, 4)
    assert qr_deviation({"a": a}, (a, torch.full((1, 4), 0.5))) > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "panel"), [(200, 16), (2048, 32)])
def test_tf32x3_updates_on_the_card_are_accurate_and_repeatable(n, panel):
    inputs = mixed_rank_batch(4, n, n, torch.float32, "cuda")
    first, second = (qr(**inputs, config=DEFAULT | {"PANEL": panel}) for _ in range(2))
    assert qr_deviation(inputs, first) < TOLERANCE
    torch.testing.assert_close(first, second, rtol=0, atol=0)
