"""The committed H100 entries are those of today's campaigns and code."""

import pytest

from nbxtune.campaign.load import load_campaigns
from nbxtune.core.trials import DeviceInfo
from nbxtune.launch import intercept
from nbxtune.runner.entries import proves
from nbxtune.runner.ledger import fingerprint_of
from nbxtune.runner.lineup import grid_digest
from nbxtune.store.store import Store
from nbxtune.workers.host_code import HostCode
from tests.support import REPOSITORY

H100 = DeviceInfo("NVIDIA H100 80GB HBM3", "3.6.0")


@pytest.fixture(autouse=True)
def stock_triton_afterwards():
    yield
    intercept.uninstall()


@pytest.mark.triton
@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("campaigns/*.yaml")), ids=lambda file: file.stem)
def test_every_key_has_a_current_entry(file):
    store = Store(REPOSITORY / "results" / "store")
    (campaign,) = load_campaigns([file], rehearsal=False)
    for plan, keys in campaign.kernels:
        facts = HostCode(plan, H100).facts()
        for key_plan in keys:
            entry = store.read(H100.name, H100.triton, key_plan.key)
            sweep_again = f"Sweep {file.name} on an H100, and commit {key_plan.key}"
            assert entry and entry.status == "certified" and proves(entry, plan, key_plan), sweep_again
            assert entry.fingerprint == fingerprint_of(plan, facts, entry.key.dtype), sweep_again
            assert entry.search.grid == grid_digest(plan, facts) and not entry.search.partial, sweep_again
            assert store.campaign_file(entry) == file.resolve()
