"""Whenever and however a sweep is stopped, what it has said is stored, and the next one finishes the job."""

import os
import random
import signal
import time

import psutil
import pytest

from nbxtune.store.entry import Entry
from tests.support import axpy

KILLS = 25
FULL_DISK = """
import builtins, errno, os
def full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
"""


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_sweep_stopped_at_random_moments_loses_only_the_keys_in_flight(project, blow):
    rng = random.Random(blow)
    # Short proofs, so that many keys are stored while the signals fall.
    kernel = axpy(shapes={"n": list(range(20, 120))}, grid={"BLOCK": [128, 256]}, values="declared")
    campaign = project.campaign(k=kernel)
    command = ("sweep", campaign, "--device", "cpu", "--jobs", 1)
    stored = {}
    for attempt in range(KILLS):
        is_early = attempt % 5 < 2
        process = project.start(*command, cold=is_early, start_new_session=True)
        if is_early:
            # Among the imports, and around the start of the workers.
            time.sleep(rng.uniform(0.4, 2.0))
        else:
            assert process.stdout.readline().startswith("[AUTOTUNE_DEVICE]")
            if attempt % 5 == 4:
                # However slow the machine, some blows fall between keys that are being stored.
                assert process.stdout.readline().startswith("[AUTOTUNE_WINNER]")
            time.sleep(rng.uniform(0, 0.4))
        os.killpg(process.pid, blow)
        out, err = process.communicate()
        assert "Traceback" not in err
        # Python ends by the signal itself if that struck inside an `exec`. A shell reports both as 130.
        assert process.returncode in (128 + blow, -blow)
        now = project.snapshot()
        assert stored.items() <= now.items()
        assert len(now) - len(stored) >= out.count("[AUTOTUNE_WINNER]")
        assert all(Entry.loads(text).is_served for text, _ in now.values())
        stored = now
        # A fork server that is still importing torch finds out only afterwards that it is alone.
        assert not psutil.wait_procs(project.processes(), timeout=120)[1]
    assert stored, "no sweep got far enough to show anything"
    finished = project.run(*command[:-2])
    assert len(finished.lines("WINNER")) == 100 - len(stored) and len(project.entries()) == 100


def test_a_full_disk_is_a_fault_that_harms_no_entry(project):
    campaign = project.campaign(k=axpy())
    project.run("sweep", campaign)
    stored, files = project.snapshot(), set(project.store.rglob("*"))
    project.campaign(k=axpy(grid={"BLOCK": [64, 128, 256]}))
    ran = project.run(
        "sweep", campaign, "-k", env=project.at_startup(FULL_DISK + "os.fsync = full"), expect=3
    )
    assert "No space left" in ran.lines("FAULT")[0] and not ran.lines("WINNER")
    assert project.snapshot() == stored and set(project.store.rglob("*")) == files


def test_a_journal_that_cannot_be_written_is_a_fault(project):
    on_a_full_device = (
        "real = open\n"
        "builtins.open = lambda f, *a, **k: real('/dev/full' if str(f).endswith('.jsonl') else f, *a, **k)"
    )
    ran = project.run(
        "sweep", project.campaign(k=axpy()), env=project.at_startup(FULL_DISK + on_a_full_device), expect=3
    )
    assert "Cannot write the journal" in ran.lines("FAULT")[0] and not project.processes()


def test_a_torn_journal_is_still_replayed(project):
    swept = project.run("sweep", project.campaign(k=axpy(shapes={"n": [100, 200]})))
    journal = swept.run_directory / "journal.jsonl"
    journal.write_bytes(b"\n".join(journal.read_bytes().splitlines()[:3])[:-40])
    stored = project.snapshot()
    assert len(project.run("sweep", "--replay", swept.run_directory).lines("WINNER")) == 1
    assert project.snapshot() == stored


def test_a_budget_gives_every_key_a_partial_winner_that_a_later_run_continues(project):
    project.write(
        "stalling.py",
        """
        import os, time, sound

        seen = set()

        def run(x, y, config):
            seen.add(config["TWIN"])
            if os.getenv("STALL") and len(seen) > 10:
                time.sleep(600)
            return sound.axpy(x, y)
        """,
    )
    kernel = axpy(kernel=None, call="stalling.py:run", shapes={"n": [10, 20, 30, 40]})
    # The budget follows this machine's pace, and the stall keeps a fast one from finishing.
    first_round = project.campaign(k={**kernel, "grid": {"TWIN": [0, 1]}})
    flags = ("--device", "cpu", "--jobs", 1)
    budget_s = 2 + 2 * project.run("sweep", first_round, *flags, "--store", "other", "--json").json["seconds"]

    campaign = project.campaign(
        rules={"launch_timeout": 600}, k={**kernel, "grid": {"TWIN": list(range(40))}}
    )
    ran = project.run("sweep", campaign, *flags, "--budget", budget_s, env={"STALL": "1"})
    before = project.entries()
    assert [(entry["status"], entry["search"]["partial"]) for entry in before] == [("certified", True)] * 4
    assert "4 from a partial search" in ran.lines("SUMMARY")[0]

    again = project.run("sweep", campaign, "--device", "cpu", "--only", "n=10")
    assert len(again.finished[0]["candidates"]) == 40 - len(before[0]["search"]["tried"]) // 8 + 1
    assert not project.entries()[0]["search"]["partial"]
