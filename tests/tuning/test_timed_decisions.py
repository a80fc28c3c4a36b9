"""What is decided by times: which winner is kept, what is disturbed, and what has regressed."""

import json

import pytest

from nbxtune.model.trials import Survey
from tests.fake_device import QUIET_CONTROL_US, FakeRunner, kernel


def test_a_stored_winner_is_replaced_only_by_more_than_the_noise(project, nbxtune, fake):
    fake.times_us = {128: 100, 256: 99.9, 512: 80}
    nbxtune("sweep", project.campaign(k=kernel(128)))
    assert nbxtune("sweep", project.campaign(k=kernel(256))).verdicts() == {128: "won", 256: "beaten"}
    assert nbxtune("sweep", project.campaign(k=kernel(512))).verdicts() == {128: "beaten", 512: "won"}
    assert [entry["config"] for entry in project.entries()] == [{"BLOCK": 512}]


def test_a_disturbed_key_is_timed_again_and_then_left_unstored(project, nbxtune, fake):
    fake.control_us = 2 * QUIET_CONTROL_US
    ran = nbxtune("sweep", project.campaign(k=kernel(128, 256)), expect=1)
    first, second = ran.lines("NOISE")
    assert "timed again" in first and "do not count" in second
    assert "not stored" in ran.lines("WINNER")[0] and not project.entries()


def test_times_from_a_spell_of_throttling_choose_nothing(project, nbxtune, fake):
    campaign = project.campaign(k=kernel(128, 256))
    fake.times_us, fake.control_us = {128: 400, 256: 300}, 2 * QUIET_CONTROL_US
    nbxtune("sweep", campaign, expect=1)
    samples_in_a_race = len(fake.steps("sample")) // 2
    fake.log.clear()

    def recover_after_the_first_race(*_):
        if len(fake.steps("sample")) > samples_in_a_race:
            fake.times_us, fake.control_us = {128: 100, 256: 200}, QUIET_CONTROL_US

    fake.trouble = recover_after_the_first_race
    (noise,), (entry,) = nbxtune("sweep", campaign).lines("NOISE"), project.entries()
    assert "2.0 x its usual time" in noise
    assert entry["config"] == {"BLOCK": 128} and entry["time_us"] == pytest.approx(100, abs=1)


def test_a_slower_winner_is_flagged_and_one_that_the_default_beats_is_not_carried_over(
    project, nbxtune, fake
):
    fake.times_us = {128: 100, 256: 200}
    nbxtune("sweep", project.campaign(k=kernel(128, default={"BLOCK": 256})))
    stored = project.snapshot()
    fake.times_us = {128: 150, 256: 200}
    assert "50% slower than its stored time" in nbxtune("certify", expect=1).lines("REGRESSION")[0]
    assert project.snapshot() == stored

    (file,) = stored
    file.write_text(json.dumps({**json.loads(file.read_text()), "triton": "3.0.0"}))
    file.parents[2].rename(file.parents[3] / "triton-3-0-0")
    stored = project.snapshot()
    fake.times_us = {128: 100, 256: 50}
    assert "slower than the default" in nbxtune("certify", expect=1).lines("FAILED")[0]
    assert project.snapshot() == stored


def test_a_stored_winner_still_races_when_the_grid_gains_a_parameter(project, nbxtune, fake):
    nbxtune("sweep", project.campaign(k=kernel(128)))
    wider = kernel(grid={"BLOCK": 256, "num_warps": 2})
    assert nbxtune("sweep", project.campaign(k=wider)).verdicts() == {128: "won", 256: "beaten"}


def test_a_faster_default_wins_unless_where_rules_it_out(project, nbxtune, fake):
    fake.times_us = {128: 100, 256: 50}
    nbxtune("sweep", project.campaign(k=kernel(128, default={"BLOCK": 256}, where="BLOCK <= 128")))
    assert [entry["config"] for entry in project.entries()] == [{"BLOCK": 128}]

    # It was behind the default when it was stored, so only a wider gap is a regression.
    assert "1 held" in nbxtune("certify").lines("SUMMARY")[0]
    fake.times_us = {128: 100, 256: 25}
    assert "slower than the default" in nbxtune("certify", expect=1).lines("REGRESSION")[0]

    nbxtune("sweep", project.campaign(k=kernel(128, default={"BLOCK": 256})), "--fresh")
    assert [entry["config"] for entry in project.entries()] == [{"BLOCK": 256}]


def test_each_config_of_a_default_function_is_raced_and_may_win_whatever_where_says(
    project, nbxtune, fake, monkeypatch
):
    def survey(runner, workload):
        return Survey({"BLOCK": 512}, other_defaults=({"BLOCK": workload.problem.shape["n"]},))

    monkeypatch.setattr(FakeRunner, "survey", survey)
    fields = {"shapes": {"n": [64, 300]}, "default": "absent:defaults", "where": "BLOCK >= 128"}
    campaign = project.campaign(k=kernel(128, 256, **fields))
    nbxtune("sweep", campaign)
    assert sorted(entry["config"]["BLOCK"] for entry in project.entries()) == [64, 128]
    assert "2 current" in nbxtune("sweep", campaign).text


@pytest.mark.parametrize(("grid_us", "winner"), [(1005, 64), (995, 64), (950, 128)])
def test_the_fastest_of_a_functions_defaults_keeps_a_tie(
    project, nbxtune, fake, monkeypatch, grid_us, winner
):
    defaults = Survey({"BLOCK": 64}, other_defaults=({"BLOCK": 512},))
    monkeypatch.setattr(FakeRunner, "survey", lambda *_: defaults)
    fake.times_us = {64: 1000, 512: 1010, 128: grid_us}
    nbxtune("sweep", project.campaign(k=kernel(128, default="absent:defaults")))
    assert [entry["config"]["BLOCK"] for entry in project.entries()] == [winner]
