import pytest
import torch

import nbxtune
from nbxtune.kernels import conv2d as module
from nbxtune.kernels.conv2d import conv2d, reference

pytestmark = pytest.mark.triton

DTYPES = [torch.float16, torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture
def images(device):
    torch.manual_seed(0)

    def make(*shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)

    return make


def assert_convolves(out, x, weight, bias=None, **options):
    exact = reference(x.double(), weight.double(), None if bias is None else bias.double(), **options)
    tolerance = max(2 * torch.finfo(x.dtype).eps, 1e-4)
    assert out.dtype == x.dtype
    torch.testing.assert_close(out.double(), exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("channels", "filters"), [(3, 70), (6, 16), (12, 6), (24, 3), (48, 32)])
def test_a_padded_3x3_layer(images, dtype, channels, filters):
    x, weight = images(2, channels, 7, 5, dtype=dtype), images(filters, channels, 3, 3, dtype=dtype)
    bias = torch.randn(filters).to(x)
    out = conv2d(x, weight, bias, padding=1)
    assert out.is_contiguous(memory_format=torch.channels_last)
    assert_convolves(out, x, weight, bias, padding=1)


@pytest.mark.parametrize(
    ("taps", "options"),
    [
        ((1, 1), {}),
        ((1, 1), {"padding": 2}),
        ((3, 2), {"stride": (2, 3), "padding": (0, 2)}),
        ((2, 3), {"dilation": (3, 2), "padding": 1}),
        ((3, 3), {"groups": 2, "stride": 2}),
        ((3, 3), {"groups": 4, "padding": 1, "dilation": 2}),
    ],
)
def test_options(images, taps, options):
    x, weight = images(1, 4, 8, 9), images(8, 4 // options.get("groups", 1), *taps)
    bias = torch.randn(16).to(x)[::2]
    assert_convolves(conv2d(x, weight, bias, **options), x, weight, bias, **options)


def test_a_contiguous_input_gives_a_contiguous_output(images):
    x, weight = images(2, 5, 6, 7).contiguous(), images(4, 5, 3, 3).contiguous()
    out = conv2d(x, weight)
    assert out.is_contiguous()
    assert_convolves(out, x, weight)


def test_nothing_around_a_slice_reaches_the_result(images):
    x = images(3, 16, 8, 8).fill_(torch.nan)[1:2, 4:12, 1:-1, 1:-1].normal_()
    weight = images(7, 16, 5, 5).fill_(torch.nan)[1:-1, 4:12, 1:-1, 1:-1].normal_()
    assert_convolves(conv2d(x, weight, padding=1), x, weight, padding=1)


def test_a_stored_config_is_looked_up_by_the_campaigns_key(images, monkeypatch):
    asked = []

    def lookup(kernel, *, dtype, default, **shape):
        asked.append((kernel, shape))
        return {**default, "BLOCK_M": 16, "BLOCK_N": 16, "BLOCK_K": 16}

    monkeypatch.setattr(nbxtune, "lookup", lookup)
    x, weight = images(1, 5, 6, 7), images(20, 5, 3, 3)
    assert_convolves(conv2d(x, weight), x, weight)
    assert asked == [("sr/conv2d", {"C_in": 5, "C_out": 20, "H": 6, "W": 7})]


@pytest.mark.parametrize("channels", [1, 4])
def test_64_bit_indices_give_the_same_result(images, monkeypatch, channels):
    monkeypatch.setattr(module, "needs_int64", lambda *tensors: True)
    x, weight = images(2, channels, 5, 6), images(3, channels, 3, 3)
    assert_convolves(conv2d(x, weight, padding=1), x, weight, padding=1)


def test_empty_tensors(images):
    assert conv2d(images(0, 3, 5, 5), images(4, 3, 3, 3)).shape == (0, 4, 3, 3)
    assert conv2d(images(1, 3, 5, 5), images(0, 3, 3, 3)).shape == (1, 0, 3, 3)
    x = images(1, 0, 3, 3)
    assert conv2d(x, images(2, 0, 3, 3), torch.tensor([1, 2]).to(x)).flatten().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(4, 5, 5)}, "x must be 4-dimensional"),
        ({"x": torch.zeros(1, 3, 5, 5)}, "x has 3 channels"),
        ({"x": torch.zeros(1, 4, 5, 5).double()}, "not torch.float64"),
        ({"x": torch.zeros(1, 4, 5, 5).half()}, "weight must be torch.float16"),
        ({"bias": torch.zeros(5)}, "bias must have shape"),
        ({"groups": 4}, "divisor of the 6 filters"),
        ({"stride": 0}, "stride must be"),
        ({"padding": "same"}, "padding must be"),
        ({"dilation": 3}, "does not fit"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        conv2d(**{"x": torch.zeros(1, 4, 5, 5), "weight": torch.zeros(6, 4, 3, 3), **change})


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(images):
    x = torch.randn(1, 8300, 8192, 32, dtype=torch.float16, device="cuda").permute(0, 3, 1, 2)
    weight = images(32, 32, 3, 3, dtype=torch.float16)
    out = conv2d(x, weight)
    assert out.numel() > 2**31
    assert_convolves(out[:, :, -2:], x[:, :, -4:], weight)
