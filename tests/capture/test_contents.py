"""What is kept of a tensor gives its values back, and holds nothing that the kernel was not given."""

import math
import random

import pytest
import torch

from nbxtune.capture import filling, keeping
from nbxtune.capture.contents import Contents
from nbxtune.capture.keeping import Given, Keeper, view_of
from nbxtune.correctness.bitwise import bits

DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float64,
    torch.float8_e4m3fn,
    torch.int8,
    torch.int64,
    torch.bool,
]


def keep(keeper, tensor, *, is_read=True):
    dtype = str(tensor.dtype).removeprefix("torch.")
    view = view_of("x", dtype, tensor.storage_offset(), list(tensor.shape), list(tensor.stride()))
    keeper.keep("name", {view: Given(tensor.untyped_storage(), is_read)})


def replayed(folder, whole, *, real=True):
    flat = torch.zeros(whole.nbytes, dtype=torch.uint8, device=whole.device).view(whole.dtype)
    filling.fill({"x": flat}, Contents.read(folder, "name").takes[0], folder, real=real)
    return flat.view(whole.shape)


def kept_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.bin"))


def test_any_view_comes_back_bit_for_bit_and_only_its_own_elements_are_kept(tmp_path, device, monkeypatch):
    monkeypatch.setattr(keeping, "_CHUNK", 100)
    views = [
        lambda x: x,
        lambda x: x[3:9],
        lambda x: x[:, 1::3].T,
        lambda x: x[5, 7],
        lambda x: x[2, :4],
        lambda x: x[4].expand(3, -1),
    ]
    for number, (dtype, view) in enumerate((dtype, view) for dtype in DTYPES for view in views):
        (folder := tmp_path / str(number)).mkdir()
        values = 30 * torch.randn(20, 24, device=device)
        if dtype.is_floating_point:
            values[random.Random(number).randrange(20)] = math.nan
        whole = values > 0 if dtype == torch.bool else values.to(dtype)
        keep(Keeper(folder, 10**9), view(whole))
        back = replayed(folder, whole)
        if dtype.is_floating_point:
            assert back.float().isnan().equal(values.isnan())
            back, whole = (each.double().nan_to_num() for each in (back, whole))
        assert bits(view(back)).equal(bits(view(whole))), (dtype, number)
        assert kept_bytes(folder) <= view(whole).numel() * dtype.itemsize


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :40]])
def test_above_the_cap_there_are_real_rows_with_the_largest_value_and_every_nan(tmp_path, device, view):
    whole = torch.randn(4001, 48, device=device) + 10 * torch.arange(48, device=device)
    whole[1234, 5], whole[3000:3500], whole[17, 3] = -1e6, math.nan, -math.inf
    keep(Keeper(tmp_path, 2_000_000), view(whole))
    back, given = view(replayed(tmp_path, whole)), view(whole)
    assert kept_bytes(tmp_path) < 64_000
    assert back.isnan().equal(given.isnan()) and back.isneginf().equal(given.isneginf())
    assert back[1234].equal(given[1234]) and back[-1].equal(given[-1])
    assert torch.isin(back[:1000, -1], given[:, -1]).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_the_first_launches_leave_room_for_hundreds_more(tmp_path, dtype):
    keeper, tensor = Keeper(tmp_path, 50_000_000), torch.arange(100_000).to(dtype)
    view = view_of("x", str(dtype).removeprefix("torch."), 0, [len(tensor)], [1])
    for number in range(700):
        keeper.keep(f"launch{number}", {view: Given((tensor + number).untyped_storage(), True)})
    first, last = (Contents.read(tmp_path, f"launch{number}").takes[0].tensors[0] for number in (0, 699))
    assert not first.slices and last.slices and kept_bytes(tmp_path) <= 50_000_000


def test_floats_are_drawn_for_the_race_and_an_outputs_old_values_are_not_kept(tmp_path, device):
    gates = -2 - torch.rand(1000, device=device)
    keep(Keeper(tmp_path, 10**9), gates)
    drawn = replayed(tmp_path, gates, real=False)
    assert -1.3 < drawn.min() < drawn.max() < -0.7

    (folder := tmp_path / "output").mkdir()
    keep(Keeper(folder, 10**9), gates, is_read=False)
    assert not kept_bytes(folder) and not replayed(folder, gates).equal(gates)


def test_a_later_launch_is_kept_only_if_its_values_go_further(tmp_path, device):
    keeper, takes = Keeper(tmp_path, 10**9), []
    for size in (0, 1, 1, 0.5, 3, 1, math.inf):
        keep(keeper, size * torch.randn(500, device=device) if size else torch.zeros(500, device=device))
        takes.append(len(Contents.read(tmp_path, "name").takes))
    assert takes == [1, 2, 2, 2, 3, 3, 4]
    assert not Contents.read(tmp_path, "name").takes[0].constants
