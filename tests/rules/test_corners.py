"""The corners of the rules: what decides a refusal, which memory counts, and when a rule is off."""

import json

import psutil
import pytest

from nbxtune.devices import host
from nbxtune.model.spec import Rules
from nbxtune.model.trials import DeviceInfo
from nbxtune.rules import swap
from nbxtune.rules.footprint import MemoryBudget
from tests.support import axpy, hazards

LOOKALIKES = """
import hazards

class NarrowerError(hazards.UnsupportedError):
    pass

def copy(x, config):
    if config["HAZARD"] == "words":
        raise RuntimeError("out of resource: shared memory, Required: 9, Hardware limit: 1\\nPTXAS error")
    if config["HAZARD"] == "subclass":
        raise NarrowerError("no")
    if config["HAZARD"].startswith("slow"):
        config["HAZARD"] = "slow"
    return hazards.copy(x, config)
"""


@pytest.mark.triton
def test_a_refusal_goes_by_class_and_slow_configs_share_a_line_unless_verbose(project):
    project.write("lookalikes.py", LOOKALIKES)
    rules = {"refusals": ["hazards.py:UnsupportedError"], "slow": {"vs_best": 10}}
    kernel = hazards("none", "words", "subclass", "slow1", "slow2", call="lookalikes.py:copy")
    sweep = ("sweep", project.campaign(rules=rules, k=kernel), "--device", "cpu", "-k")
    ran = project.invoke(*sweep, expect=3)
    slow = dict.fromkeys(("slow1", "slow2"), "slow")
    assert ran.verdicts() == {"none": "won", "words": "fault", "subclass": "refused", **slow}
    (fault,), (said,) = ran.lines("FAULT"), ran.lines("SLOW")
    assert "To reproduce" in fault and "2 configs out" in said

    first, second = project.invoke(*sweep, "-v", "--store", "other", expect=3).lines("SLOW")
    assert "HAZARD=slow1" in first and "HAZARD=slow2" in second


@pytest.mark.triton
def test_the_benchs_own_copies_count_towards_the_footprint(project):
    # The arguments take 12 MB, well under the limit.
    kernel = axpy(shapes={"n": 2**21}, grid={"BLOCK": 2**20}, default={"BLOCK": 2**20})
    campaign = project.campaign(rules={"memory_limit": "40MB"}, k=kernel)
    ran = project.invoke("sweep", campaign, "--device", "cpu", expect=1)
    assert ran.verdicts() == {2**20: "footprint"}
    results = json.loads((ran.run_directory / "results.json").read_text())
    assert results["exit_code"] == 1 and ran.run_directory.parent == project.folder / "results" / "runs"


def test_nine_tenths_of_the_lower_of_the_memory_and_the_limit_may_be_used():
    for room in (
        MemoryBudget(1000),
        MemoryBudget(1000, 5000),
        MemoryBudget(5000, 1000),
        MemoryBudget(None, 1000),
    ):
        assert room.judge(900) is None and room.judge(901).verdict == "footprint"


@pytest.mark.parametrize(
    ("controller", "limit", "usage"),
    [("", "memory.max", "memory.current"), ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes")],
)
def test_a_cgroups_limit_lowers_the_hosts_memory(monkeypatch, tmp_path, controller, limit, usage):
    for name, text in {limit: "5000", usage: "2000", "memory.stat": "anon 2000"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "_groups", lambda asked: [tmp_path] * (asked == controller))
    assert host.available_bytes() == 3000
    (tmp_path / limit).write_text("max")
    assert host.available_bytes() > 5000


def test_memory_that_cannot_be_read_fits_everything(monkeypatch):
    def unreadable():
        raise OSError("no such file")

    monkeypatch.setattr(psutil, "virtual_memory", unreadable)
    monkeypatch.setattr(host, "_groups", lambda _: [])
    assert MemoryBudget(host.available_bytes()).judge(2**60) is None


@pytest.mark.parametrize(("setting", "applies"), [("auto", True), ("never", False)])
def test_swap_counts_on_a_card_that_shares_the_hosts_memory_unless_turned_off(setting, applies):
    assert swap.applies(Rules(swap=setting), DeviceInfo("Card", "3", shares_host_memory=True)) == applies


@pytest.mark.parametrize(
    ("readings", "fired"),
    [([0, 999_999], False), ([0, 500_000, 1_000_000], True), ([0, 2_000_000, 0], True), ([0, None], False)],
)
def test_swap_has_grown_from_one_megabyte(readings, fired):
    watch = swap.SwapWatch()
    for reading in readings:
        watch.read(reading)
    assert watch.fired == fired


@pytest.mark.triton
def test_a_config_that_had_no_room_is_tried_by_the_next_sweep_and_a_refused_one_is_not(project):
    kernel = hazards("none", "scratch", "out_of_memory", "unsupported")
    rules = {"refusals": ["hazards.py:UnsupportedError"], "memory_limit": "100MB", "on_fault": "continue"}
    ran = project.invoke("sweep", project.campaign(rules=rules, k=kernel), "--device", "cpu", expect=3)
    assert list(ran.verdicts().values()) == ["won", "footprint", "fault", "refused"]

    sweep = ("sweep", project.campaign(rules=rules | {"memory_limit": "4GB"}, k=kernel), "--device", "cpu")
    verdicts = project.invoke(*sweep, expect=3).verdicts()
    assert verdicts.keys() == {"none", "scratch", "out_of_memory"} and verdicts["scratch"] == "beaten"


@pytest.mark.triton
def test_a_fault_in_the_default_that_a_campaign_names_is_a_fault(project):
    campaign = project.campaign(k=hazards("none", default={"HAZARD": "typo"}))
    ran = project.invoke("sweep", campaign, "--device", "cpu", "-k", expect=3)
    (fault,) = ran.lines("FAULT")
    assert "laod" in fault and """--config '{"HAZARD": "typo"}'""" in fault
    assert ran.verdicts() == {"none": "won"}
