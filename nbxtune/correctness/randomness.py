"""Makes a call draw the same random numbers as its reference."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from nbxtune.correctness import trees


def seed_everything(seed: int) -> None:
    """Seeds every global generator that an input function might draw from."""
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def has_drawn_since(seed: int) -> bool:
    """Tells whether a global generator was drawn from since `seed_everything(seed)`. Reseeds them."""
    reached = _generator_states()
    seed_everything(seed)
    return reached != _generator_states()


def _generator_states() -> object:
    # numpy's state is slow to read, and one draw identifies it as well.
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return random.random(), numpy.random.random(), [state.numpy().tobytes() for state in states]


def rewinders(inputs: dict[str, Any]) -> Iterator[Callable[[], object]]:
    """Yields, for each generator among the inputs, a function that puts it back in its present state."""
    for _, leaf in trees.leaves(inputs):
        if isinstance(leaf, torch.Generator | numpy.random.RandomState):
            state: Any = leaf.get_state()
            yield functools.partial(leaf.set_state, state)
        elif isinstance(leaf, numpy.random.Generator):
            yield functools.partial(setattr, leaf.bit_generator, "state", leaf.bit_generator.state)
        elif isinstance(leaf, random.Random):
            yield functools.partial(leaf.setstate, leaf.getstate())
