import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nbxtune
from nbxtune.kernels.fp4 import DEFAULT, fp4_gemm
from nbxtune.kernels.fp4_format import decode, decode_then_gemm, exact_gemm, random_operands

SMALL_TILES = DEFAULT | {"BLOCK_M": 16, "BLOCK_N": 32, "num_warps": 4}

# Run in a process of its own, since Triton cannot compile in one where it interprets.
PRINT_SM_100_PTX = """
import types, torch, triton
from triton.backends.compiler import GPUTarget
from nbxtune.kernels import fp4, fp4_format

triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 100, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
))
torch.cuda.get_device_capability = lambda device: (10, 0)
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(multi_processor_count=148)
run = fp4.fp4_gemm_kernel.run
fp4.fp4_gemm_kernel.run = lambda *args, warmup, **kwargs: print(run(*args, warmup=True, **kwargs).asm["ptx"])
fp4.fp4_gemm(**fp4_format.random_operands(128, 256, 512, torch.float16, "meta"), config=fp4.DEFAULT)
"""


def operands(M, N, K, device, dtype=torch.float16):
    torch.manual_seed(0)
    return random_operands(M, N, K, dtype, device)


def assert_is_product(c, inputs):
    exact = exact_gemm(**inputs)
    assert c.dtype == inputs["out_dtype"]
    rounding = torch.finfo(c.dtype).eps
    torch.testing.assert_close(c.double(), exact, rtol=rounding, atol=rounding * exact.abs().mean().item())


def test_decodes_all_sixteen_codes_low_half_first():
    packed = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8)
    scale = torch.ones(1, 1).to(torch.float8_e4m3fn)
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert decode(packed, scale, torch.float64).tolist() == [magnitudes + [-value for value in magnitudes]]


@pytest.mark.parametrize(
    ("M", "N", "K", "changes"),
    [
        pytest.param(1, 32, 256, {}, id="one row"),
        pytest.param(37, 45, 256, {"GROUP_M": 2}, id="ragged"),
        pytest.param(16, 40, 768, {"SPLIT_K": 2}, id="uneven splits"),
        pytest.param(8, 32, 256, {"SPLIT_K": 3}, id="more splits than steps"),
        pytest.param(8, 32, 768, {"BLOCK_K": 512}, id="short last step"),
    ],
)
def test_matches_the_reference(device, M, N, K, changes):
    inputs = operands(M, N, K, device)
    assert_is_product(fp4_gemm(**inputs, config=SMALL_TILES | changes), inputs)


@pytest.mark.parametrize("scale", [448.0, 2.0**-6, pytest.param(2.0**-9, marks=pytest.mark.gpu)])
def test_is_exact_at_extreme_scales(device, scale):
    inputs = operands(16, 32, 256, device, torch.float32)
    for name in ("a_scales", "b_scales"):
        inputs[name] = torch.full(inputs[name].shape, scale, device=device).to(torch.float8_e4m3fn)
    assert_is_product(fp4_gemm(**inputs, config=SMALL_TILES), inputs)


def test_the_baseline_computes_the_same_product():
    inputs = operands(8, 8, 256, "cpu")
    assert_is_product(decode_then_gemm(**inputs), inputs)


def test_looks_up_its_key_when_given_no_config(device, monkeypatch):
    asked = []
    monkeypatch.setattr(nbxtune, "lookup", lambda name, **key: asked.append((name, key)) or SMALL_TILES)
    fp4_gemm(**operands(3, 8, 256, device))
    assert asked == [("fp4/fp4_gemm", {"dtype": torch.float16, "default": DEFAULT, "M": 3, "N": 8, "K": 256})]


def test_rejects_bad_arguments():
    with pytest.raises(ValueError, match="K must be a multiple of 256"):
        fp4_gemm(**operands(4, 4, 128, "cpu"))
    inputs = operands(4, 4, 256, "cpu")
    for change, message in [
        ({"b": inputs["b"][:, :64]}, r"\[4, 128\] and \[4, 64\]"),
        ({"a_scales": inputs["a_scales"].half()}, "a_scales must be torch.float8_e4m3fn"),
        ({"b_scales": inputs["b_scales"][:2]}, r"b_scales must be .* \[4, 16\]"),
        ({"a": torch.zeros(4, 129, dtype=torch.uint8)[:, 1:]}, "aligned to 16 bytes"),
        ({"out_dtype": torch.int32}, "out_dtype"),
        ({"config": DEFAULT | {"BLOCK_K": 128}}, "BLOCK_K"),
    ]:
        with pytest.raises(ValueError, match=message):
            fp4_gemm(**inputs | change)


@pytest.mark.triton
def test_the_native_path_compiles_for_sm_100():
    ptx = subprocess.check_output(
        [sys.executable, "-c", PRINT_SM_100_PTX],
        cwd=Path(nbxtune.__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        text=True,
    )
    assert "mxf4nvf4" in ptx


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"BLOCK_M": 64, "BLOCK_N": 64, "SPLIT_K": 2, "num_warps": 4}])
def test_programs_on_the_card_take_several_tiles_each(changes):
    inputs = operands(1000, 4096, 2048, "cuda")
    assert_is_product(fp4_gemm(**inputs, config=DEFAULT | changes), inputs)
