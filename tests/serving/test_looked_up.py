import itertools

import pytest

from nbxtune.model.guards import TAKES_CONFIG
from nbxtune.serving.looked_up import LaunchSummary, Lookups
from tests.built import entry, launching

PROOF = launching("k", lookup_only=TAKES_CONFIG)
ANSWERS = {1: entry(1, proof=PROOF), 2: entry(2, proof=PROOF, config={"BLOCK": 128}), 3: None}


def launch(**arguments):
    return LaunchSummary.of("k", PROOF.covers.forms[0].caller, arguments)


@pytest.mark.parametrize("order", list(itertools.permutations(ANSWERS)))
def test_a_launch_is_a_hit_by_its_own_lookup_whichever_came_last(order):
    lookups = Lookups()
    for n in order:
        lookups.record("fp16", {"n": n}, ANSWERS[n])
        lookups.latest = ANSWERS[n]
    assert lookups.gave_config_to(launch(n=1, BLOCK=64)) and lookups.gave_config_to(launch(n=2, BLOCK=128))
    assert not lookups.gave_config_to(launch(n=3, BLOCK=64))


def test_a_winner_that_has_since_been_withdrawn_is_no_hit():
    lookups = Lookups()
    lookups.record("fp16", {"n": 1}, ANSWERS[1])
    lookups.record("fp16", {"n": 1}, None)
    assert not lookups.gave_config_to(launch(n=1, BLOCK=64))
