"""The race and the guided search, scored on samples recorded on an H100."""

import gzip
import io
import json
import random
import statistics

import pytest

import nbxtune
from nbxtune.model.estimate import Estimate
from nbxtune.search.race import Race
from tests.support import REPOSITORY

RECORDING = REPOSITORY / "tests" / "fixtures" / "h100.json.gz"
RECORDED = json.loads(gzip.decompress(RECORDING.read_bytes()))


def regrets(result, recording=RECORDED):
    found = []
    for key, recorded in zip(result.keys, recording["keys"], strict=True):
        assert dict(key.key.parts) == recorded["shape"]
        times = {place: statistics.median(us) for place, us in enumerate(recorded["us"]) if us}
        found.append(times[recording["configs"].index(key.config)] / min(times.values()))
    return found


def replayed(tmp_path, file=RECORDING, **options):
    return nbxtune.sweep(
        replay=file, out=tmp_path, store=tmp_path / "store", console=io.StringIO(), **options
    )


def test_the_race_picks_as_well_as_an_exhaustive_search_and_stores_nothing(tmp_path):
    found = [regret for seed in range(5) for regret in regrets(replayed(tmp_path, seed=seed))]
    assert statistics.geometric_mean(found) <= 1.005 and max(found) <= 1.03
    assert not (tmp_path / "store").exists()


def test_a_guided_search_tries_a_third_and_loses_little(tmp_path):
    results = [replayed(tmp_path, seed=seed, search="guided") for seed in range(5)]
    assert all(key.verdicts["untried"] >= 240 for result in results for key in result.keys)
    assert statistics.geometric_mean(regret for result in results for regret in regrets(result)) <= 1.005


@pytest.mark.parametrize("seed", [0, 10])
def test_a_lone_fast_config_that_one_key_has_compiled_is_timed_on_the_others(tmp_path, seed):
    # On two of these keys, the second best config is 1.2 and 1.6 times slower than the best.
    file = RECORDING.with_name("norms.json.gz")
    result = replayed(tmp_path, file, seed=seed, search="guided")
    assert max(regrets(result, json.loads(gzip.decompress(file.read_bytes())))) <= 1.05


def test_a_campaign_narrows_a_replay_to_its_own_keys_and_grid(project):
    shape = RECORDED["keys"][0]["shape"]
    grid = {"BM": [64, 7], "BN": [32, 64], "BK": 64, "num_warps": 4, "num_stages": 3}
    code = {"kernel": "absent:k", "call": "absent:f", "reference": "absent:g"}
    campaign = project.campaign(
        matmul={**code, "inputs": {"a": ["M"]}, "dtype": "fp16", "shapes": shape, "grid": grid}
    )
    ran = project.invoke("sweep", campaign, "--replay", RECORDING, "--json")
    assert ran.json["keys"][0]["verdicts"] == {"won": 1, "beaten": 1, "untried": 2}


@pytest.mark.parametrize("recorded", RECORDED["keys"], ids=lambda recorded: str(recorded["shape"]))
def test_a_config_raced_against_itself_is_a_tie(recorded):
    times = min(filter(None, recorded["us"]), key=statistics.median)
    rng = random.Random(0)
    races = [Race(lambda order: rng.choices(times, k=len(order)), rng) for _ in range(1000)]
    finals = [race.run([0, 1], compared=[0, 1]).finals for race in races]
    assert sum(one.beats(other) for one, other in map(dict.values, finals)) <= 10


def test_a_clear_gap_is_no_tie():
    rng = random.Random(0)
    fast, slow = (Estimate.of([rng.gauss(mean, 0.4) for _ in range(24)]) for mean in (20, 21))
    assert fast.beats(slow) and not slow.beats(fast)


def test_the_race_is_interleaved_thrifty_and_judges_finalists_on_fresh_samples():
    rng, asked = random.Random(0), []

    def sample(order):
        asked.append(order)
        # The last config is lucky in every heat.
        luck = 1.0 if len(order) > 20 and len(set(order)) <= 4 else 0.9
        return [(10.5 * luck if config == 49 else 10 + config) * rng.gauss(1, 0.005) for config in order]

    standings = Race(sample, rng).run(range(50), compared=[0])
    assert standings.order[:2] == [0, 49]
    assert standings.finals[49].us == pytest.approx(10.5, rel=0.01)
    assert len(standings.samples_us[40]) == 1 and asked[0] != sorted(asked[0])
    assert all(set(asked[-1][lap : lap + 2]) == {0, 49} for lap in range(0, len(asked[-1]), 2))


def test_a_lone_good_config_is_found_among_noisy_launches():
    def is_found(seed):
        rng = random.Random(seed)
        times = [10.0, *[10.35] * 7]
        race = Race(lambda order: [times[config] * rng.gauss(1, 0.06) for config in order], rng)
        return race.run(range(len(times))).order[0] == 0

    assert sum(map(is_found, range(600))) >= 570
