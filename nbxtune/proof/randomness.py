"""Makes a call draw the same random numbers as its reference."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from nbxtune.proof import trees


def seed_everything(seed: int) -> None:
    """An input function may draw from any of these."""
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def has_drawn_since(seed: int) -> bool:
    """Whether any generator has moved since `seed_everything(seed)`. It moves them itself."""
    reached = _whereabouts()
    seed_everything(seed)
    return reached != _whereabouts()


def _whereabouts() -> object:
    """A draw tells as much as numpy's whole state, which is slow to read."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return random.random(), numpy.random.random(), [state.numpy().tobytes() for state in states]


def rewinders(inputs: dict[str, Any]) -> Iterator[Callable[[], object]]:
    """For each generator among the inputs, what takes it back to where it is now."""
    for _, leaf in trees.leaves(inputs):
        if isinstance(leaf, torch.Generator | numpy.random.RandomState):
            state: Any = leaf.get_state()
            yield functools.partial(leaf.set_state, state)
        elif isinstance(leaf, numpy.random.Generator):
            yield functools.partial(setattr, leaf.bit_generator, "state", leaf.bit_generator.state)
        elif isinstance(leaf, random.Random):
            yield functools.partial(leaf.setstate, leaf.getstate())
