"""A fault is blamed on the guilty config alone, and leaves nothing behind."""

import shlex

import pytest

from tests.conftest import HAS_GPU
from tests.support import axpy, hazards

pytestmark = pytest.mark.triton


def test_keep_going_outlives_every_hazard(project):
    guilty = ["typo", "illegal_address", "abort", "unsupported", "out_of_memory", "hang"]
    guilty += ["assertion"] if HAS_GPU else []
    rules = {"launch_timeout": "4s", "slow": None}
    innocent = [{"HAZARD": f"none{number}"} for number in range(len(guilty))]
    pairs = zip(({"HAZARD": name} for name in guilty), innocent, strict=False)
    configs = [config for pair in pairs for config in pair]
    campaign = project.campaign(rules=rules, k=hazards(grid=None, configs=configs), after=axpy())
    ran = project.run("sweep", campaign, "--keep-going", expect=3)
    faults = {name: c["exclusion"] for name, c in ran.candidates("k").items() if c["verdict"] == "fault"}
    assert sorted(faults) == sorted(guilty)
    assert faults["typo"]["reason"] == "AttributeError" and "laod" in faults["typo"]["detail"]
    assert "SIGABRT" in faults["abort"]["detail"]
    assert faults["hang"]["reason"] == "launch_timeout passed"
    assert {v for name, v in ran.verdicts("k").items() if name not in guilty} == {"won", "beaten"}
    assert len(ran.lines("FAULT")) == len(guilty) and len(project.entries()) == 2
    assert not project.processes()
    assert ran.err == "" and "Fatal Python error" in (ran.run_directory / "workers.log").read_text()


def test_out_of_memory_is_tried_once_more_in_a_fresh_worker(project):
    ran = project.run("sweep", project.campaign(k=hazards("out_of_memory_once")))
    assert ran.verdicts() == {"out_of_memory_once": "won"}
    assert (project.folder / "short-worker").exists()


def test_a_fault_stops_the_run_keeps_its_work_and_says_how_to_reproduce_it(project):
    campaign = project.campaign(before=axpy(), k=hazards("none", "unsupported", "none2"), after=axpy())
    ran = project.run("sweep", campaign, "--jobs", 1, expect=3)
    (fault,) = ran.lines("FAULT")
    assert "c/k fp32 n=256, config HAZARD=unsupported" in fault and "hazards.py:" in fault
    assert ran.verdicts("k")["none2"] == "untried"
    assert ran.out.splitlines()[-1].startswith("[AUTOTUNE_SUMMARY]")
    if not HAS_GPU:
        assert [entry["kernel"] for entry in project.entries()] == ["c/before"]
    program, *arguments = shlex.split(fault.partition("To reproduce: ")[2])
    again = project.run(*arguments, expect=3)
    assert program == "nbxtune" and again.verdicts() == {"unsupported": "fault"}


def test_on_fault_continue_goes_on_past_a_broken_reference(project):
    project.write("broken.py", "def reference(x, y):\n    return x.no_such_method()\n")
    campaign = project.campaign(
        rules={"on_fault": "continue"}, k=axpy(reference="broken.py:reference"), ok=axpy()
    )
    ran = project.run("sweep", campaign, expect=3)
    assert (
        "broken.py:2" in ran.lines("FAULT")[0] and "config" not in ran.lines("FAULT")[0].split("To repro")[0]
    )
    assert set(ran.verdicts("k").values()) == {"untried"}
    assert [entry["kernel"] for entry in project.entries()] == ["c/ok"]


@pytest.mark.gpu
def test_a_new_worker_races_many_configs_that_only_the_crashed_one_had_loaded(project):
    innocent = [f"none{number}" for number in range(24)]
    rules = {"launch_timeout": "3s"}
    campaign = project.campaign(rules=rules, k=hazards(*innocent, "illegal_address"))
    ran = project.run("sweep", campaign, "--keep-going", expect=3)
    assert len(ran.lines("FAULT")) == 1 and len(project.entries()) == 1


@pytest.mark.gpu
def test_an_endless_compile_is_ended(project):
    ran = project.run(
        "sweep", project.campaign(rules={"compile_timeout": 3}, k=hazards("endless_compile", "none"))
    )
    assert ran.verdicts() == {"endless_compile": "slow", "none": "won"}
    assert "compile ended after" in ran.lines("SLOW")[0] and not project.processes()


def test_a_finished_keys_memory_is_freed_without_waiting_for_the_collector(project):
    project.write(
        "watchful.py",
        """
        import gc, weakref, sound
        gc.disable()
        seen = weakref.WeakValueDictionary()

        def run(x, y):
            seen[len(x)] = x
            assert len(seen) == 1, f"the inputs of sizes {list(seen)} are all alive"
            return sound.axpy(x, y)
        """,
    )
    campaign = project.campaign(k=axpy(call="watchful.py:run", shapes={"n": [100, 200, 300]}))
    assert len(project.run("sweep", campaign, "--jobs", 1).lines("WINNER")) == 3
