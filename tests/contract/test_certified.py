"""What is decided by times, on an interpreter that poses as a card and reads its times from a file."""

import json

import pytest

from tests.scale.test_cards import FAKE_CARDS
from tests.support import axpy

pytestmark = pytest.mark.triton

SCRIPTED_TIMER = """
import json
from nbxtune.core.trials import Samples

def sample(self, runs, at):
    script, times_us = json.load(open("times.json")), []
    for position, run in enumerate(runs):
        at(position)
        run()
        block = os.environ["LAST_BLOCK"]
        self.samples = getattr(self, "samples", {})
        self.samples[block] = self.samples.get(block, 0) + 1
        times_us.append(script[block] + (-1) ** self.samples[block])
    return Samples(times_us, control_us=[script["control"]] * len(runs), quiet_control_us=10.0)

def open_scripted(choice):
    from nbxtune.devices import interpreter
    interpreter._WallClock.sample = sample
    return open_device(choice)

interface.open_device = open_scripted
"""
HOST_CODE = """
import os, sound

def run(x, y, config):
    os.environ["LAST_BLOCK"] = str(config["BLOCK"])
    return sound.axpy_by_config(x, y, config)
"""


@pytest.fixture
def project(project):
    project.write("timed.py", HOST_CODE)
    project.environment |= project.at_startup(FAKE_CARDS.format(names=["Card"]) + SCRIPTED_TIMER)
    return project


def set_times(project, times_us, control=10):
    """By BLOCK. Each sample is a microsecond off, and the control takes 10 on a quiet card."""
    project.write("times.json", json.dumps({**times_us, "control": control}))


def campaign(project, *blocks, **fields):
    kernel = axpy(kernel=None, call="timed.py:run", grid={"BLOCK": list(blocks)}, **fields)
    return project.campaign(k=kernel)


def test_a_stored_winner_is_replaced_only_by_more_than_the_noise(project):
    set_times(project, {128: 100, 256: 99.9, 512: 80})
    project.run("sweep", campaign(project, 128))
    assert project.run("sweep", campaign(project, 256)).verdicts() == {128: "won", 256: "beaten"}
    assert project.run("sweep", campaign(project, 512)).verdicts() == {128: "beaten", 512: "won"}
    assert [entry["config"] for entry in project.entries()] == [{"BLOCK": 512}]


def test_a_disturbed_key_is_timed_again_and_then_left_unstored(project):
    set_times(project, {128: 100, 256: 200}, control=20)
    ran = project.run("sweep", campaign(project, 128, 256), expect=1)
    first, second = ran.lines("NOISE")
    assert "timed again" in first and "do not count" in second
    assert "not stored" in ran.lines("WINNER")[0] and not project.entries()


RECOVERS_ONCE_NOTICED = """
from nbxtune.runner.crew import Crew

def say(self, tag, text, said=Crew.say):
    if "timed again" in text:
        json.dump({128: 100, 256: 200, "control": 10}, open("times.json", "w"))
    said(self, tag, text)

Crew.say = say
"""


def test_times_from_a_spell_of_throttling_choose_nothing(project):
    set_times(project, {128: 400, 256: 300}, control=20)
    card = FAKE_CARDS.format(names=["Card"]) + SCRIPTED_TIMER + RECOVERS_ONCE_NOTICED
    ran = project.run("sweep", campaign(project, 128, 256), env=project.at_startup(card))
    (noise,), (entry,) = ran.lines("NOISE"), project.entries()
    assert "2.0 x its usual time" in noise
    assert entry["config"] == {"BLOCK": 128} and entry["time_us"] == pytest.approx(100, abs=1)


def test_a_slower_winner_is_flagged_and_one_that_the_default_beats_is_not_carried_over(project):
    set_times(project, {128: 100, 256: 200})
    project.run("sweep", campaign(project, 128, default={"BLOCK": 256}))
    stored = project.snapshot()
    set_times(project, {128: 150, 256: 200})
    assert "50% slower than its stored time" in project.run("certify", expect=1).lines("REGRESSION")[0]
    assert project.snapshot() == stored

    (file,) = stored
    file.write_text(json.dumps({**json.loads(file.read_text()), "triton": "3.0.0"}))
    file.parents[2].rename(file.parents[3] / "triton-3-0-0")
    stored = project.snapshot()
    set_times(project, {128: 100, 256: 50})
    assert "slower than the default" in project.run("certify", expect=1).lines("FAILED")[0]
    assert project.snapshot() == stored


def test_a_stored_winner_still_races_when_the_grid_gains_a_parameter(project):
    set_times(project, {128: 100, 256: 200})
    project.run("sweep", campaign(project, 128))
    wider = axpy(kernel=None, call="timed.py:run", grid={"BLOCK": 256, "num_warps": 2})
    assert project.run("sweep", project.campaign(k=wider)).verdicts() == {128: "won", 256: "beaten"}


def test_a_faster_default_wins_unless_where_rules_it_out(project):
    set_times(project, {128: 100, 256: 50})
    project.run("sweep", campaign(project, 128, default={"BLOCK": 256}, where="BLOCK <= 128"))
    assert [entry["config"] for entry in project.entries()] == [{"BLOCK": 128}]

    # It was behind the default when it was stored, so only a wider gap is a regression.
    assert "1 held" in project.run("certify").lines("SUMMARY")[0]
    set_times(project, {128: 100, 256: 25})
    assert "slower than the default" in project.run("certify", expect=1).lines("REGRESSION")[0]

    project.run("sweep", campaign(project, 128, default={"BLOCK": 256}), "--fresh")
    assert [entry["config"] for entry in project.entries()] == [{"BLOCK": 256}]
