"""Makes kernels, wrappers and launches from a seed, and compares a served run of them with a plain one.

Usage: generated_launches.py FIRST_SEED LAST_SEED
"""

import contextlib
import functools
import importlib
import io
import json
import random
import sys
import threading
from pathlib import Path

import numpy as np
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.runtime import Autotuner, jit

import nbxtune
from nbxtune.triton_adapter.fast import allowance
from tests.fast.recording_card import Card

STORAGE = torch.zeros(256)


class Weight(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


class Redirecting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return function(STORAGE.view(torch.int32)[1:], *args[1:], **kwargs or {})


VALUES = {
    "tensor": [
        *(STORAGE, STORAGE[4:], STORAGE[1:], STORAGE.view(torch.int32), torch.nn.Parameter(STORAGE[8:])),
        *(None, torch.zeros(4, device="meta"), triton.reinterpret(STORAGE, tl.int32), 64),
        *(Weight(STORAGE), Weight(STORAGE[1:]), STORAGE.as_subclass(Redirecting)),
    ],
    "integer": [
        7,
        9,
        32,
        48,
        1,
        0,
        -16,
        -3,
        2**31 - 1,
        2**31,
        2**40 + 1,
        -(2**31) - 1,
        2**63,
        2**64,
        1.0,
        True,
    ],
    "float": [0.5, 1.0, 2.5, 1, np.float64(3.0), "text"],
    "tuple": [(3, STORAGE), (5, STORAGE[4:]), (1, STORAGE), (16, STORAGE[1:]), (3,)],
    "constexpr": [4, 8, True, "relu", None, tl.float16, (1, 2), tl.constexpr(4)],
}
OPTIONS = [{}, {}, {"num_warps": 2}, {"enable_fp_fusion": False}, {"extern_libs": {}}, {"no_such_option": 1}]
LOCK = threading.RLock()
events = []
"""What the program's own functions have been called with."""


class Logging(Autotuner):
    def run(self, *args, **kwargs):
        events.append(("subclass", len(args), sorted(kwargs)))
        return super().run(*args, **kwargs)


class FlaCacheMode:
    DISABLED, ON = "off", "on"


FLA_CACHE_MODE = FlaCacheMode.DISABLED


class AutotuneKey:
    build = len


class WithConfigFiles(Autotuner):
    """Has the form of flash-linear-attention's autotuner."""

    def should_check_fla_cache(self, key):
        if FLA_CACHE_MODE is FlaCacheMode.DISABLED:
            return False
        return key >= 0

    def run(self, *args, **kwargs):
        key = AutotuneKey.build(args)
        if self.should_check_fla_cache(key):
            events.append(("config files", key))
        return super().run(*args, **kwargs)


def logging(run):
    @functools.wraps(run)
    def wrapper(self, *args, **kwargs):
        events.append(("wrapper", len(args), sorted(kwargs)))
        return run(self, *args, **kwargs)

    return wrapper


def locking(run):
    @functools.wraps(run)
    def locked(self, *args, **kwargs):
        with LOCK:
            return run(self, *args, **kwargs)

    return locked


def changing_grid(meta):
    """Triton launches with what the dict holds afterwards."""
    meta.update({name: 0.25 for name, value in meta.items() if type(value) is float and name.startswith("f")})
    return len(meta), 2


class Program:
    def __init__(self, seed, card):
        self.rng, self.card = random.Random(seed), card
        kinds = self.rng.choices(list(VALUES), [4, 4, 1, 1, 2], k=self.rng.randint(2, 5))
        self.kinds = {f"{kind[0]}{at}": kind for at, kind in enumerate(kinds)}
        self.module = self._module(seed)
        self.kernel = self.jit = self.module.kernel
        self.tuner = None
        for layer in self.rng.choice([[], [], ["h"], ["t"], ["h", "t"], ["t", "h"]]):
            self.kernel = self._heuristics() if layer == "h" else self._autotuner()
        self.steps = self._steps()

    def _module(self, seed):
        rng, parameters = self.rng, []
        for name, kind in self.kinds.items():
            annotations = {"constexpr": ["tl.constexpr"], "integer": ["", "", "", "tl.int64"]}.get(kind, [""])
            parameters.append(f"{name}: {each}" if (each := rng.choice(annotations)) else name)
        options = {
            option: [
                name
                for name, kind in self.kinds.items()
                if kind in ("tensor", "integer") and rng.random() < 0.2
            ]
            for option in ("do_not_specialize", "do_not_specialize_on_alignment")
        }
        Path(f"kernel_{seed}.py").write_text(
            "import triton, triton.language as tl\nLIMIT = tl.constexpr(3)\n"
            "def told(grid, _, named): return {'grid': grid, 'types': [*map(type, named.values())]}\n"
            f"@triton.jit(**{options}, launch_metadata=told)\n"
            f"def kernel({', '.join(parameters)}, "
            "extra=5, EVEN: tl.constexpr = 0, BLOCK: tl.constexpr = 16):\n"
            "    tl.static_assert(LIMIT > 0)\n"
        )
        importlib.invalidate_caches()
        return importlib.import_module(f"kernel_{seed}")

    def _heuristics(self):
        last = list(self.kinds)[-1]

        def whole(arguments):
            events.append(("heuristic", sorted(arguments)))
            return 16 * len(events[-1][1])

        values = {"EVEN": lambda meta: isinstance(meta[last], int) and self.card.stream % 2, "extra": whole}
        return triton.heuristics(dict(list(values.items())[: self.rng.randint(1, 2)]))(self.kernel)

    def _autotuner(self):
        def hook(arguments):
            events.append(("pre_hook", sorted(arguments), arguments["BLOCK"], LOCK._is_owned()))

        def bench(call, quantiles):
            call()
            return [len(self.card.launches) % 3] * 3

        blocks = (32, 64)[: self.rng.choice([1, 2, 2, 2])]
        configs = [triton.Config({"BLOCK": each}, pre_hook=self.rng.choice([None, hook])) for each in blocks]
        keys = [name for name, kind in self.kinds.items() if kind == "integer"][:1]
        kind = self.rng.choice([Autotuner, Logging, WithConfigFiles])
        self.tuner = kind(self.kernel, self.jit.arg_names, configs, keys, None, None, do_bench=bench)
        return self.tuner

    def _steps(self):
        """Each launch differs from one usual launch in a single way, so that a test that is missing shows."""
        rng, steps = self.rng, []
        usual = {name: rng.choice(VALUES[kind][:3]) for name, kind in self.kinds.items()}
        grids = [
            (3,),
            (2, 5),
            [1, 2, 3],
            (0,),
            lambda meta: (meta["BLOCK"], meta["extra"]),
            changing_grid,
            (),
        ]
        form = {
            "positional": rng.randint(0, len(usual)),
            "grid": rng.choice(grids[:6]),
            "options": {},
            "how": "[]",
        }
        others = {
            "positional": range(len(usual) + 1),
            "grid": grids,
            "options": OPTIONS,
            "how": ["run", "warmup"],
        }
        for _ in range(24):
            name = rng.choice([*usual, *usual, *others])
            if name in usual:
                launch = usual | {name: rng.choice(VALUES[self.kinds[name]])}, form
            else:
                launch = usual, form | {name: rng.choice(others[name])}
            steps += [functools.partial(self._launch, usual, form), functools.partial(self._launch, *launch)]
        for change in rng.sample(self._changes(), 6):
            steps.append(functools.partial(self._while, change, steps[0]))
        return steps

    def _launch(self, values, form):
        items = list(values.items())
        args = [value for _, value in items[: form["positional"]]]
        kwargs = dict(items[form["positional"] :]) | form["options"]
        try:
            if form["how"] == "[]":
                binary = self.kernel[form["grid"]](*args, **kwargs)
            else:
                binary = self.kernel.run(*args, grid=form["grid"], warmup=form["how"] == "warmup", **kwargs)
        except Exception as error:
            return type(error).__name__, str(error)
        is_current = binary in self.jit.device_caches[self.card.device][0].values()
        return binary.hash, is_current, str(getattr(self.tuner, "best_config", ""))

    def _changes(self):
        def hook(*args, **kwargs):
            events.append(("hook", len(args), sorted(kwargs)))

        def around_launch(told):
            events.append(("launch hook", {**told.get(), "function": None}))

        def setting(owner, name, value):
            before = getattr(owner, name)
            return lambda: setattr(owner, name, value), lambda: setattr(owner, name, before)

        chain = self.rng.choice([knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook])
        changes = [
            setting(self.card, "device", 1),
            setting(self.card, "stream", 7),
            setting(self.module, "LIMIT", tl.constexpr(4)),
            setting(knobs.runtime, "debug", True),
            setting(knobs.runtime, "launch_enter_hook", around_launch),
            (lambda: chain.add(around_launch), lambda: chain.remove(around_launch)),
            (lambda: self.jit.add_pre_run_hook(hook), self.jit.pre_run_hooks.clear),
            (self.jit.device_caches.clear, list),
        ]
        if tuner := self.tuner:
            changes += [(tuner.cache.clear, list), setting(tuner, "configs", tuner.configs[-1:])]
            changes += [setting(config, "num_warps", 8) for config in tuner.configs]
            changes += [setting(Autotuner, "run", wrap(Autotuner.run)) for wrap in (logging, locking)]
        if type(tuner) is WithConfigFiles:
            changes += [setting(sys.modules[__name__], "FLA_CACHE_MODE", FlaCacheMode.ON)] * 4
            changes += [setting(WithConfigFiles, "should_check_fla_cache", lambda *_: True)] * 2
        return changes

    @staticmethod
    def _while(change, launch):
        before = launch(), launch(), launch()
        change[0]()
        try:
            return *before, launch(), launch(), launch()
        finally:
            change[1]()

    def run(self):
        """Returns what each step returned, launched and called, in three rounds."""
        if self.tuner:
            self.tuner.cache.clear()
        self.card.launches.clear()
        found = []
        for step in self.steps * 3:
            events.clear()
            launches = len(self.card.launches)
            # While a path is written, heuristics are called more often.
            found.append(
                (step(), self.card.launches[launches:], list(map(str, dict.fromkeys(map(str, events)))))
            )
        return found


def launches_through_triton(program):
    """Counts those of the usual launch, and those of all the others, once each has been made twice."""
    stock, calls = jit.compute_cache_key, []
    launches = [
        step for step in program.steps if step.func == program._launch and step.args[1]["how"] != "warmup"
    ]
    working = [step for step in launches * 2 if step()[1] is True]
    jit.compute_cache_key = lambda *arguments: calls.append(1) or stock(*arguments)
    for step in working:
        step()
    jit.compute_cache_key = stock
    return len(calls), len(working)


def compare(seed, card):
    program = Program(seed, card)
    plain = program.run()
    with nbxtune.serve(), contextlib.redirect_stderr(io.StringIO()):
        served = program.run()
        slow, launches = launches_through_triton(program)
    pairs = enumerate(zip(plain, served, strict=True))
    wrong = [f"seed {seed}, step {at}: {one} became {other}" for at, (one, other) in pairs if one != other]
    return wrong[:1], slow, launches


if __name__ == "__main__":
    sys.path.insert(0, "")
    # These programs change their kernels so often that they would soon be left to Triton.
    allowance.FREE_PATHS = 10**6
    card, (first, last) = Card(), map(int, sys.argv[1:])
    wrong, slow, launches = zip(*(compare(seed, card) for seed in range(first, last + 1)), strict=True)
    print(
        json.dumps(
            {
                "wrong": [each for found in wrong for each in found],
                "slow": sum(slow),
                "launches": sum(launches),
            }
        )
    )
