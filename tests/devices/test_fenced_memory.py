"""Where a launch's buffers are put. Host memory stands in for the card's mappings."""

import pytest
import torch

from nbxtune.devices.fenced_memory import CudaRegion, FencedMemory

PAGE = 4096


class HostRegion:
    def __init__(self, least_bytes):
        self.size = -(-least_bytes // PAGE) * PAGE
        self._memory = torch.empty(self.size, dtype=torch.uint8)
        self.start = self._memory.data_ptr()

    def free(self):
        del self._memory


@pytest.mark.parametrize("on_card", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_buffer_touches_each_end_of_its_region_in_turn(on_card):
    device, regions, launches = torch.device("cuda:0" if on_card else "cpu"), [], []

    def new_region(size):
        regions.append(CudaRegion(0, size) if on_card else HostRegion(size))
        return regions[-1]

    def launch(kernel, whole, *, part):
        assert torch.equal(whole, x) and part.data_ptr() == whole[3].data_ptr() and part.stride() == (2,)
        launches.append(whole.data_ptr())

    x = torch.arange(100.0, device=device)
    fence = FencedMemory(device, new_region)
    fence.launch(launch, None, (x,), {"part": x[3::2]})
    (region,) = regions
    assert launches == [region.start + region.size - x.nbytes, region.start, x.data_ptr()]
    fence.free()
    assert not fence.held_bytes
