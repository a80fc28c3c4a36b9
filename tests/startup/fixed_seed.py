"""Fixes the seed of a run that has no `--seed`, and of torch on the CPU, so that no test fails by chance."""

import os
import random
import types

SEED = "NBXTUNE_TEST_SEED"
"""The variable that picks another seed. If it is empty, each run draws its own, as outside the tests."""


def seed_torch(torch):
    torch.default_generator.manual_seed(_generator().getrandbits(32))


def _seed_runs(options):
    options.random = types.SimpleNamespace(SystemRandom=_generator)


def _generator():
    """Returns a new generator each time, so that its first number depends on the variable alone."""
    return random.Random(os.getenv(SEED, "0") or None)


PATCHES = {"torch": seed_torch, "nbxtune.tuning.options": _seed_runs}
