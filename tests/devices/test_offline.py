import pytest

WORKER = """
import os
from nbxtune.devices import discovery, offline
from nbxtune.model.trials import Target

with offline.without_cards(Target("cuda", 120, 32, 101_376), "A new card"):
    # What kernels' modules do as they are imported.
    import torch, triton

    driver = triton.runtime.driver.active
    table = torch.zeros(2**40, device=driver.get_active_torch_device())
    assert table.is_cuda and torch.cuda.is_available()
    assert (torch.cuda.get_device_name(), torch.cuda.get_device_capability()) == ("A new card", (12, 0))
    assert driver.utils.get_device_properties(0)["max_shared_mem"] == 101_376

assert os.environ["CUDA_VISIBLE_DEVICES"] == "" and not discovery.card_is_present()
print(torch.cuda.is_initialized(), torch.cuda.is_available())
"""


@pytest.mark.triton
def test_a_module_that_uses_the_card_as_it_is_imported_opens_none(project):
    assert project.python(WORKER, env={"CUDA_VISIBLE_DEVICES": "0"}).out == "False False\n"
