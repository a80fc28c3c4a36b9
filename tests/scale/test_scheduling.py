"""The scheduler's parts, and the whole of it on simulated cards."""

import os
import threading
from pathlib import Path

import pytest

from nbxtune.core.keys import Bucket, Key
from nbxtune.devices.turns import Turns
from nbxtune.runner.backlog import Backlog
from nbxtune.runner.jobs import Job, Wait
from nbxtune.runner.roster import Case, Failure, Roster
from nbxtune.runner.stations import Station
from nbxtune.store.neighbours import Neighbours
from tests.support import REPOSITORY


def stations(*machines):
    return [Station(None, None, f"{machine}{number}", machine) for number, machine in enumerate(machines)]


def failure(station, charge="crash", progress=0):
    return Failure(station, charge, "", progress)


def test_a_failure_stands_once_three_cards_of_two_machines_have_met_it():
    cards = stations(*"aaaab")
    roster, case = Roster(cards), Case()
    second = roster.hear(case, failure(cards[0]))
    third = roster.hear(case, failure(second))
    assert second is cards[4] and third in cards[1:4] and roster.hear(case, failure(third)) is None
    assert roster.close(case, third) == []
    assert all(roster.hear(Case(), failure(card)) is None for card in cards)


def test_a_machine_whose_cards_all_fail_convicts_no_config():
    cards = stations(*"aaaab")
    roster = Roster(cards)
    assert [roster.hear(Case(), failure(card)) for card in cards[:4]] == [cards[4]] * 4


def test_when_cards_fail_differently_the_one_that_got_furthest_is_believed():
    good, bad = cards = stations(*"aa")
    roster, to_go = Roster(cards), []
    for _ in range(3):
        case = Case()
        assert roster.hear(case, failure(good, "a real bug", progress=5)) is bad
        assert roster.hear(case, failure(bad, "crash")) is good
        assert roster.hear(case, failure(good, "a real bug", progress=5)) is None
        to_go.append([each.station for each in roster.close(case, good)])
    assert to_go == [[], [], [bad]]


def test_a_confirmed_fault_does_not_make_a_card_right_about_the_whole_key():
    good, bad = cards = stations(*"aa")
    roster, case = Roster(cards), Case()
    assert roster.hear(case, Failure(good, "a real bug", "", 5, is_of_one_trial=True)) is bad
    assert roster.hear(case, Failure(bad, "a real bug", "", 0, is_of_one_trial=True)) is None
    assert roster.hear(case, Failure(bad, "the same bug again", "", 0, is_of_one_trial=True)) is None
    assert roster.hear(case, failure(bad, "no config passed")) is good


def test_rare_mishaps_never_retire_a_card():
    one, other = cards = stations(*"aa")
    roster = Roster(cards)
    for mishap in range(10):
        roster.hear(case := Case(), failure(one, mishap))
        assert roster.close(case, other) == []
        for _ in range(20):
            roster.close(Case(), one)


def test_an_idle_card_takes_a_key_that_another_has_only_traced():
    busy, idle = cards = stations(*"aa")
    running, traced, uncompiled, pinned = jobs = [
        Job(None, Case(), home) for home in (None, None, None, busy)
    ]
    backlog = Backlog(Roster(cards), jobs)
    for job in jobs:
        assert backlog.take(busy, wants_more=True) is job
        backlog.park(busy, job, None, Wait({"binary"} if job is uncompiled else set()))
    assert backlog.take(busy, wants_more=True).job is running
    assert backlog.take(idle, wants_more=True) is traced and backlog.take(idle, wants_more=True) is None
    assert [opened.job for opened in backlog.open_at(busy)] == [running, uncompiled, pinned]


def test_one_pool_builds_each_binary_once_for_each_kind_of_card(project):
    ran = project.python(
        f"""
        import dataclasses, json, pathlib, sys
        sys.path.insert(0, {str(REPOSITORY / "tests" / "benchmarks")!r})
        import scaling

        for kernel in scaling.RECORDED["compile"].values():
            kernel["seconds"] = [0.01] * len(kernel["seconds"])
        site = scaling.Site(3, 0)
        smaller = dataclasses.replace(scaling.INFO.target, shared_bytes=100_000)
        scaling.INFO = dataclasses.replace(scaling.INFO, name="smaller", target=smaller)
        site.all[0].cards += scaling.Site(1, 0).all[0].cards
        pathlib.Path("c.json").write_text(json.dumps(scaling.campaign(10)))
        scaling.sweep([pathlib.Path("c.json")], scaling.SweepOptions(), site, scaling.RunConsole(sys.stdout))
        """
    )
    refused = {}
    for name in ("simulated H100", "smaller"):
        keys = [event for event in ran.finished if event["result"]["device"] == name]
        assert [key["result"]["outcome"] for key in keys] == ["tuned"] * 10
        assert sum(key["compile_s"] for key in keys) == pytest.approx(2 * 360 * 0.01)
        (refused[name],) = {key["result"]["verdicts"]["refused"] for key in keys}
    assert refused["simulated H100"] == 28 < refused["smaller"]
    assert len({event["card"] for event in ran.finished}) == 4


def test_a_card_has_one_holder_at_a_time():
    card, entered = f"test-{os.getpid()}", threading.Event()

    def second_sweep():
        with Turns(card):
            entered.set()

    with Turns(card):
        threading.Thread(target=second_sweep, daemon=True).start()
        assert not entered.wait(0.2)
    assert entered.wait(30)
    Path(f"/tmp/nbxtune-{card}.lock").unlink(missing_ok=True)


def test_the_stores_index_finds_every_overlap_and_notices_another_writer(tmp_path):
    parts = [(("M", m), ("N", n)) for m in (8, Bucket(1, 8), Bucket(5, 16)) for n in (1, 2)] + [(("N", 1),)]
    keys = {str(each): Key("c/k", "fp16", each) for each in parts}
    neighbours = Neighbours(tmp_path)
    for name, key in keys.items():
        neighbours.add(name, key)
    for key in keys.values():
        assert set(neighbours.overlapping(key)) == {name for name in keys if keys[name].overlaps(key)}
    neighbours.seal()
    (tmp_path / "theirs.json").touch()
    assert not neighbours.is_sealed
