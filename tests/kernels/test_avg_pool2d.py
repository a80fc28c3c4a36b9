import pytest
import torch

from nbxtune.kernels import avg_pool2d as module
from nbxtune.kernels.avg_pool2d import avg_pool2d, reference

pytestmark = pytest.mark.triton

DTYPES = [torch.float16, torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_pools(out, x, *arguments, **options):
    torch.testing.assert_close(out, reference(x.double(), *arguments, **options).to(x.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_the_output_keeps_the_layout(device, dtype, layout):
    x = torch.randn(2, 35, 9, 10, dtype=dtype, device=device).contiguous(memory_format=layout)
    out = avg_pool2d(x, 2)
    assert out.is_contiguous(memory_format=layout)
    assert_pools(out, x, 2)


@pytest.mark.parametrize("options", [{}, {"count_include_pad": False}, {"divisor_override": -3}])
@pytest.mark.parametrize("geometry", [(3, 2, 1), ((2, 5), (1, 3), (1, 2)), ((5, 6), None, 0), (1, 1, 0)])
def test_options_on_a_slice_surrounded_by_nan(device, geometry, options):
    x = torch.full((1, 5, 7, 8), torch.nan, device=device)[:, 1:-1, 1:-1, 1:-1].normal_()
    assert_pools(avg_pool2d(x, *geometry, **options), x, *geometry, **options)


def test_64_bit_indices_give_the_same_result(device, monkeypatch):
    monkeypatch.setattr(module, "needs_int64", lambda *tensors: True)
    x = torch.randn(2, 3, 5, 6, device=device)
    assert_pools(avg_pool2d(x, 3, 2, 1, count_include_pad=False), x, 3, 2, 1, count_include_pad=False)


def test_an_empty_batch(device):
    assert avg_pool2d(torch.zeros(0, 3, 4, 4, device=device), 2).shape == (0, 3, 2, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(4, 4)}, "x must be 4-dimensional"),
        ({"x": torch.zeros(1, 1, 4, 4).long()}, "not torch.int64"),
        ({"kernel_size": (1, 2, 3)}, "kernel_size must be"),
        ({"kernel_size": 5}, "does not fit"),
        ({"padding": 2}, "at most half"),
        ({"divisor_override": 0}, "must not be zero"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        avg_pool2d(**{"x": torch.zeros(1, 1, 4, 4), "kernel_size": 2, **change})


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    x = torch.randn(1, 8300, 8192, 32, dtype=torch.float16, device="cuda").permute(0, 3, 1, 2)
    out = avg_pool2d(x, 2, 1)
    assert out.numel() > 2**31
    assert_pools(out[:, :, -2:], x[:, :, -3:], 2, 1)
