"""An object that is described as JSON and built again is the same, as far as a fingerprint can tell."""

import collections
import enum
import functools
import json
import math
import random
import sys
import types

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from nbxtune.capture import objects
from nbxtune.capture.locating import Locator
from nbxtune.capture.recording import NotCapturableError
from nbxtune.triton_adapter.config_values import live_values, stored_config
from nbxtune.triton_adapter.fingerprint import KernelFingerprints, fingerprint
from nbxtune.user_code import imports
from tests.support import REPOSITORY

pytestmark = pytest.mark.triton


def rebuilt(thing):
    data = objects.describe(thing, Locator(sys.path, str(REPOSITORY)), "it")
    return imports.saved_object(json.dumps(data), REPOSITORY)


def scaling_by(factor):
    @triton.JITFunction
    def scaled(x):
        return x * factor

    return scaled


def random_value(rng, depth=0):
    leaves = [None, True, 1, 1.0, -math.inf, "é", tl.float16, torch.bfloat16, tl.constexpr(3), np.int64(2)]
    leaves += [range(4), frozenset("ab"), math.prod, tl.pointer_type(tl.float32), triton.cdiv]
    if depth == 3 or rng.random() < 0.3:
        return rng.choice(leaves)
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    named = {f"field_{at}": item for at, item in enumerate(items)}
    makers = [
        lambda: items,
        lambda: tuple(items),
        lambda: named,
        lambda: types.SimpleNamespace(**named),
        lambda: collections.namedtuple("Fields", named)(*items),
        lambda: functools.partial(max, *items),
    ]
    return rng.choice(makers)()


def test_random_data_comes_back_the_same():
    rng = random.Random(0)
    for _ in range(200):
        value = random_value(rng)
        assert repr(rebuilt(value)) == repr(value)


def test_a_factorys_kernel_comes_back_with_its_closure_its_options_and_its_hooks():
    Mode, Pair = enum.Enum("Mode", "FAST EXACT"), collections.namedtuple("Pair", "low high")
    mode, act = tl.constexpr(Mode.EXACT), scaling_by(tl.constexpr(3))

    def function(x, n, BLOCK: tl.constexpr = 4):
        if mode == Mode.EXACT:
            tl.store(x, act(Pair(n, n).low))

    def hook(named):
        named["calls"].append(len(kernel.configs))

    inner = triton.JITFunction(function, do_not_specialize=["n"])
    guessing = triton.heuristics({"A": lambda _: 1, "B": lambda _: 2})(inner)
    kernel = triton.autotune([triton.Config({"BLOCK": 8}, num_warps=2, pre_hook=hook)], ["n"])(guessing)

    copy = rebuilt(kernel)
    assert copy is not kernel and fingerprint(copy) == fingerprint(kernel)
    assert (copy.keys, copy.configs[0].all_kwargs()) == (["n"], kernel.configs[0].all_kwargs())
    assert [heuristic({}) for heuristic in copy.fn.values.values()] == [1, 2]
    assert "'n'" in str([vars(copy.fn.fn).get(name) for name in ("kwargs", "do_not_specialize")])
    copy.configs[0].pre_hook({"calls": (calls := [])})
    assert calls == [1]


def test_a_kernel_whose_text_was_replaced_is_refused():
    kernel = scaling_by(2)
    kernel._unsafe_update_src(kernel.src.replace("*", "+"))
    with pytest.raises(NotCapturableError, match="it is a kernel whose source text was replaced"):
        rebuilt(kernel)


def test_functions_from_one_factory_are_told_apart_in_a_stored_config():
    configs = [triton.Config({"ACT": scaling_by(factor)}) for factor in (2, 3)]
    stored = stored_config(configs[1])
    assert stored["ACT"] == "<scaled factor=3>"
    assert live_values(stored, configs[0], configs)["ACT"] is configs[1].kwargs["ACT"]


def test_a_kernel_that_is_wrapped_for_each_launch_gets_the_fingerprint_of_its_wrapper():
    inner, known = scaling_by(2), KernelFingerprints()
    kernels = [triton.heuristics({"N": lambda _, n=n: n})(inner) for n in (1, 2, 1)]
    kernels.append(triton.heuristics(kernels[0].values)(scaling_by(3)))
    assert list(map(known.of, kernels)) == list(map(fingerprint, kernels))
    assert len(set(map(known.of, kernels))) == 3
