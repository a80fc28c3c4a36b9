"""How a sweep treats what `grid: auto` proposes, on a fake card."""

import asyncio
import itertools
import math

import pytest

from nbxtune.executor.inline import InlineWorker
from nbxtune.model.trials import Limits, Survey
from nbxtune.rules import slowness
from tests.fake_device import WRONG, Crash, FakeRunner, card, kernel


@pytest.fixture
def sweep(project, nbxtune, fake, monkeypatch):
    def run(own, guessed, *flags, grid="auto", expect=0, **sizes):
        survey = Survey(own[0], tuple(own), guessed=tuple(guessed))
        monkeypatch.setattr(FakeRunner, "propose", lambda *_: survey)
        auto = {**kernel(1), "kernel": "sound.py:axpy_kernel", "grid": grid}
        campaign = project.campaign(**{k: {**auto, "shapes": {"n": n}} for k, n in sizes.items()})
        return nbxtune("sweep", campaign, *flags, expect=expect)

    return run


def blocks(*values):
    return [{"BLOCK": value} for value in values]


def test_the_best_of_the_authors_list_stays_unless_it_is_clearly_beaten(project, fake, sweep):
    fake.times_us = {1: 300, 2: 100, 3: 99.5, 4: 50}
    sweep(blocks(1, 2), blocks(3), tied=1)
    sweep(blocks(1, 2), blocks(3, 4), beaten=2)
    beaten, tied = project.entries()
    assert (tied["config"], beaten["config"]) == ({"BLOCK": 2}, {"BLOCK": 4})
    assert beaten["timing"]["default"] == {"BLOCK": 2}
    assert beaten["timing"]["default_us"] == pytest.approx(100, abs=1)


@pytest.mark.parametrize(
    ("first_us", "guess_us", "winner", "default"),
    [(1000, 2000, 2, 2), (900, 2000, 1, 1), (1000, 995, 1, 2), (1000, 980, 3, 2)],
)
@pytest.mark.parametrize("mode", ["cold", "warm"])
def test_a_tie_in_the_authors_list_is_decided_by_other_timings_and_a_guess_must_beat_both(
    project, fake, sweep, monkeypatch, mode, first_us, guess_us, winner, default
):
    sample = FakeRunner.sample

    def by_mode(runner, workload, trials, order):
        fake.times_us = {1: first_us, 2: 700 if workload.other_timing == mode else 1012, 3: guess_us}
        return sample(runner, workload, trials, order)

    monkeypatch.setattr(FakeRunner, "sample", by_mode)
    for flags in ((), ("--fresh",)):
        sweep(blocks(1, 2), blocks(3), *flags, k=1)
        (entry,) = project.entries()
        assert [entry["config"], entry["timing"]["default"]] == blocks(winner, default)


def test_a_crash_while_a_tie_is_decided_leaves_the_races_order(project, fake, sweep, monkeypatch):
    sample = FakeRunner.sample

    def crashing(runner, workload, trials, order):
        samples = sample(runner, workload, trials, order)
        if workload.other_timing:
            raise Crash("an illegal address")
        return samples

    monkeypatch.setattr(FakeRunner, "sample", crashing)
    fake.times_us = {1: 100, 2: 99.5}
    sweep(blocks(1, 2), [], k=1)
    assert project.entries()[0]["config"] == {"BLOCK": 2}


def test_a_guess_that_crashes_is_no_fault(fake, sweep):
    def trouble(step, _card, _shape, config):
        if step == "check" and config["BLOCK"] == 16:
            raise Crash("an illegal address")

    fake.trouble = trouble
    ran = sweep(blocks(64), blocks(16, 32), k=1)
    assert ran.verdicts() == {16: "fault", 32: "won", 64: "beaten"} and not ran.lines("FAULT")


@pytest.mark.parametrize(("own", "guessed", "crashes"), [([64], [16, 32], 1), ([64, 16], [32], 3)])
def test_only_a_guess_that_crashed_is_kept_from_the_kernels_other_keys(
    project, fake, sweep, own, guessed, crashes
):
    crashed = []

    def trouble(step, _card, shape, config):
        if step == "check" and config["BLOCK"] == 16:
            crashed.append(shape)
            raise Crash("an illegal address")

    fake.trouble = trouble
    sweep(blocks(*own), blocks(*guessed), "--keep-going", expect=3 * (16 in own), k=[1, 2, 3], other=[1])
    assert len(crashed) == crashes + 1
    assert [entry["config"] for entry in project.entries()] == blocks(32) * 4


def crash_of_16_at_size_1(step, _card, shape, config):
    if step == "check" and (config["BLOCK"], shape["n"]) == (16, 1):
        raise Crash("an illegal address")


def test_an_exhaustive_sweep_tries_a_guess_that_was_left_out_for_a_crash(project, fake, sweep):
    fake.trouble = crash_of_16_at_size_1
    for flags, winners in (((), (32, 32)), (("--search", "exhaustive"), (32, 16))):
        sweep(blocks(64), blocks(16, 32), *flags, k=[1, 2])
        assert [entry["config"] for entry in project.entries()] == blocks(*winners)


def test_a_guess_that_crashed_on_another_key_is_tried_if_nothing_else_wins(project, fake, sweep):
    def trouble(step, card, shape, config):
        crash_of_16_at_size_1(step, card, shape, config)
        return WRONG if step == "prove" and (config["BLOCK"], shape["n"]) == (64, 2) else None

    fake.trouble = trouble
    sweep(blocks(64), blocks(16), k=[1, 2])
    assert [entry["config"] for entry in project.entries()] == blocks(64, 16)


def test_a_faulty_cards_crashes_keep_no_guess_from_another_card(project, fake, sweep):
    broken = set()

    def trouble(step, card, _shape, config):
        if card == 0 and step == "check" and config["BLOCK"] != 64:
            broken.add(card)
        if card in broken and step in ("check", "sample", "prove"):
            raise Crash("an ECC error")

    fake.cards, fake.trouble = [card(), card()], trouble
    sweep(blocks(64), blocks(16, 32), k=[1, 2, 3, 4])
    assert [entry["config"] for entry in project.entries()] == blocks(16) * 4


@pytest.fixture
def slow_to_compile(monkeypatch):
    """A BLOCK of 4,096 takes a second to compile, which counts as long."""
    call = InlineWorker.call

    async def slowly(worker, function, /, *args):
        jobs = (each for each in getattr(function, "args", ()) if getattr(each, "binary", None))
        await asyncio.sleep(any(job.binary.recipe["BLOCK"] == 4096 for job in jobs))
        return await call(worker, function, *args)

    monkeypatch.setattr(InlineWorker, "call", slowly)
    monkeypatch.setattr(slowness, "LONG_COMPILE_S", 0.1)


@pytest.mark.usefixtures("slow_to_compile")
@pytest.mark.parametrize(
    ("nearest_us", "flags", "verdict"),
    [
        (800, (), "slow"),
        (300, (), "won"),
        (103, (), "won"),
        (50, (), "won"),
        (800, ("--search", "exhaustive"), "won"),
    ],
)
def test_a_long_compile_is_waited_for_unless_the_nearest_tile_spills(fake, sweep, nearest_us, flags, verdict):
    fake.times_us = {512: 150, 1024: 100, 2048: nearest_us, 4096: 20}
    ran = sweep(blocks(512, 1024, 2048, 4096), [], "--jobs", 2, *flags, k=1)
    assert ran.verdicts()[4096] == verdict
    assert any("slow to compile" in line for line in ran.lines("SLOW")) == (verdict == "slow")


def test_effort_follows_the_share_of_device_time(project, fake, sweep):
    sizes = [2**power for power in range(4, 9)]
    space = [
        dict(zip(("BLOCK", "N", "K", "G"), each, strict=True)) for each in itertools.product(sizes, repeat=4)
    ]
    fake.time_us = lambda shape, config: (
        shape["n"] * (10 + sum((math.log2(v) - 7) ** 2 for v in config.values()))
    )
    sweep(space[:1], space[1:], light=5, heavy=500)
    checked = [shape["n"] for _, shape, _ in fake.steps("check")]
    assert checked.count(5) < 20 < checked.count(500)
    heavy, _ = project.entries()
    assert set(heavy["config"].values()) == {128}


def test_nothing_is_guessed_where_the_programs_config_moves_its_data_as_fast_as_the_card_can(fake, sweep):
    fake.limits = Limits(empty_us=4, us_per_byte=96e-8)
    took_us = {"limit": 104, "slack": 130, "sparse": 60, "empty": 4.2}
    by_size = dict(enumerate(took_us.values(), 1))
    fake.time_us = lambda shape, config: by_size[shape["n"]] * (1 if config["BLOCK"] == 1 else 3)
    sizes = dict(zip(took_us, by_size, strict=True))

    def guessed_for():
        sizes_tried = {shape["n"] for _, shape, config in fake.steps("check") if config["BLOCK"] == 2}
        return [name for name, size in sizes.items() if size in sizes_tried]

    ran = sweep(blocks(1), blocks(2), **sizes)
    assert guessed_for() == ["slack", "sparse"]
    assert "No configs were guessed for 2 keys (c/empty, c/limit)" in ran.out
    fake.log.clear()
    sweep(blocks(1), blocks(2), **sizes)
    assert not fake.steps("check")
    sweep(blocks(1), blocks(2), "--search", "exhaustive", **sizes)
    assert guessed_for() == ["limit", "empty"]


def test_a_config_that_is_listed_beside_auto_is_tried_even_at_the_limit(fake, sweep):
    fake.limits, fake.times_us = Limits(empty_us=100), {1: 100, 2: 200}
    assert sweep(blocks(1), [], grid=["auto", {"BLOCK": [2]}], k=1).verdicts() == {1: "won", 2: "beaten"}


def test_configs_are_guessed_after_all_if_the_one_at_the_limit_fails_its_proof(fake, sweep):
    fake.limits, fake.times_us = Limits(empty_us=100), {1: 100, 2: 200}
    fake.trouble = lambda step, _card, _shape, config: (
        WRONG if step == "prove" and config["BLOCK"] == 1 else None
    )
    assert sweep(blocks(1), blocks(2), k=1).verdicts()[2] == "won"
