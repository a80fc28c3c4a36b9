"""Shards are the same everywhere, even, and keep together the keys that share binaries."""

import random

import pytest

import nbxtune
from nbxtune.campaign.load import load_campaigns
from nbxtune.tuning.shards import Shard
from tests.support import REPOSITORY, axpy


def key_specs(*files):
    return [key for c in load_campaigns(files, rehearsal=False) for _, keys in c.kernels for key in keys]


def shares(plans, of):
    return [Shard(number, of).share(plans) for number in range(1, of + 1)]


@pytest.mark.parametrize("of", [1, 2, 7, 500])
def test_shards_divide_the_keys_evenly_in_whatever_order_they_are_written(of):
    plans = key_specs(*sorted((REPOSITORY / "campaigns").glob("*.yaml")))
    split = shares(plans, of)
    assert sum(map(len, split)) == len(set().union(*split)) == len(plans)
    assert max(map(len, split)) - min(map(len, split)) <= 1
    assert Shard(1, of).share(random.Random(0).sample(plans, len(plans))) == split[0]


def test_keys_that_share_binaries_stay_together_and_large_sizes_are_spread(project):
    mixed = axpy(
        dtype=["fp16", "fp32"], shapes={"n": [n * 16 + ragged for n in range(1, 41) for ragged in (0, 3)]}
    )
    plans = key_specs(project.folder / project.campaign(a=mixed, b=mixed))
    for share in shares(plans, 16):
        sizes = [dict(key.parts)["n"] for key in share]
        assert len({(key.kernel, key.dtype) for key in share}) == len({n % 16 for n in sizes}) == 1
        assert min(sizes) < 320 < max(sizes)


def test_sweep_and_certify_take_the_same_share_whatever_the_store_holds(project):
    campaign = project.campaign(k=axpy(shapes={"n": [20, 21, 32, 48, 50]}))

    def sizes(*arguments):
        return sorted(key["key"]["n"] for key in project.run(*arguments, "--json", "-j", 1).json["keys"])

    second = sizes("sweep", campaign, "--shard", "2/2")
    ran = project.python("import nbxtune; print(nbxtune.sweep('c.yaml', shard=(1, 2)).exit_code)")
    assert len(ran.lines("WINNER")) == 3 and "shard 1/2" in ran.lines("SUMMARY")[0]
    assert len(second) == 2 and len(project.entries()) == 5
    assert sizes("certify", "--shard", "2/2") == second


def test_an_empty_shard_is_no_error(project):
    campaign = project.campaign(k=axpy())
    for command in (["sweep", "--replay", REPOSITORY / "tests/fixtures/h100.json.gz"], ["certify"]):
        assert "0 keys" in project.run(*command, campaign, "--shard", "3/3").lines("SUMMARY")[0]


@pytest.mark.parametrize("shard", ["0/2", "3/2", "half", (1, 0)])
def test_a_bad_shard_is_refused(shard):
    with pytest.raises(nbxtune.NbxtuneError, match="I from 1 to N"):
        nbxtune.sweep(replay="any", shard=shard)
