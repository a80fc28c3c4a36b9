"""Opening a card, with stand-ins for torch's side of it."""

import types

import pytest
import torch

from nbxtune.devices import cuda
from nbxtune.model.trials import Target
from nbxtune.triton_adapter import drivers

MIB = 2**20


@pytest.fixture
def open_card(monkeypatch):
    def open_card(*, hip=None, cuda_version=None, l2_bytes=4 * MIB):
        properties = types.SimpleNamespace(name="Card", is_integrated=0, uuid="0", L2_cache_size=l2_bytes)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        for name, answer in {"init": None, "set_device": None, "get_device_properties": properties}.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        for name in ("CardLock", "SharedTimerState"):
            monkeypatch.setattr(cuda, name, lambda *_: None)
        return cuda.CudaDevice(0)

    return open_card


def test_the_flush_is_larger_than_the_last_level_cache(open_card, monkeypatch):
    monkeypatch.setattr(drivers, "current_target", lambda: Target("any", 0, 32, 0))
    assert open_card(hip="7.1").own_bytes == 512 * MIB
    assert open_card(cuda_version="12.8", l2_bytes=50 * MIB).own_bytes == 100 * MIB
    assert open_card(cuda_version="12.8").own_bytes == 32 * MIB


def test_a_cpu_only_torch_is_named(open_card):
    with pytest.raises(cuda.UnusableCardError, match="built for neither CUDA nor ROCm"):
        open_card()


def test_a_triton_without_the_cards_backend_is_named(open_card, monkeypatch):
    monkeypatch.setattr(drivers, "backend_names", lambda: ["intel"])
    with pytest.raises(
        cuda.UnusableCardError, match="cannot drive this card: it has no amd backend, only intel"
    ):
        open_card(hip="7.1")


def test_a_driver_that_fails_is_named_with_its_cause_and_the_cure(open_card, monkeypatch, install):
    def fail():
        raise RuntimeError("cannot locate libamdhip64.so\n" + "after trying these paths " * 50)

    monkeypatch.setattr(drivers, "current_target", fail)
    install("triton", "3.9.0")
    install("triton-rocm", "3.6.0")
    with pytest.raises(cuda.UnusableCardError, match=r"libamdhip64.*install triton-rocm==3\.6\.0") as caught:
        open_card(hip="7.1")
    assert len(str(caught.value)) < 300
