"""What a program with no nbxtune in it finds in Triton's cache after an export."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

from tests.built import CARD, store_of
from tests.conftest import HAS_GPU

pytestmark = pytest.mark.triton

ON_A_CARD = {} if HAS_GPU else {"device": CARD}
# With no card, a launch stops once its binary has been found or compiled.
PROGRAM = """
    import json, sys, types
    import torch, triton
    from triton.backends.compiler import GPUTarget

    if not (has_card := torch.cuda.is_available()):
        answers = {"target": GPUTarget("cuda", 90, 32), "device": 0, "stream": 0}
        methods = {f"get_current_{name}": lambda *_, a=answer: a for name, answer in answers.items()}
        triton.runtime.driver.set_active(types.SimpleNamespace(**methods))
    triton.runtime.Autotuner._bench = lambda *_, **__: sys.exit("it benchmarked")
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: cache_hit or sys.exit("it compiled")

    import doubling

    picks = []
    for name, n in json.loads(sys.argv[1]):
        kernel, x = getattr(doubling, f"{name}_kernel"), torch.ones(n, device="cuda" if has_card else "cpu")
        kernel.run(x, x.clone(), n, grid=(1,), warmup=not has_card)
        picks.append(kernel.best_config.kwargs["BLOCK"])
    assert "nbxtune" not in sys.modules
    print(picks)
"""


def test_a_program_starts_tuned_and_compiled_until_a_winner_is_withdrawn(project, nbxtune, swept):
    cache = project.folder / "cache"
    times_us = {
        ("double", 40): {32: 10, 16: 20},
        # The next two winners are not the author's. Triton's key holds n only for the first.
        ("double", 128): {256: 10, 32: 20},
        ("keyless", 64): {64: 5, 16: 10, 32: 11},
        ("keyless", 128): {16: 30, 32: 20},
    }
    swept.timed(times_us, **ON_A_CARD)
    ran = nbxtune("export", "--format", "triton-cache", "--out", cache)
    assert "leaves n open, so Triton gets BLOCK=32" in ran.err and "results for 9 keys" in ran.out
    variables = dict(word.split("=") for word in ran.out.splitlines()[-1].split()[1:])
    launches = [("double", 34), ("double", 36), ("double", 128), ("keyless", 64)]
    program = project.write("app.py", PROGRAM)
    picked = project.run(program, json.dumps(launches), command=[sys.executable], env=variables, cold=True)
    assert picked.json == [32, 32, 256, 32]

    (cache / "other").mkdir()
    (others := cache / "other" / "k.autotune.json").write_text('{"key": [], "configs_timings": []}')
    swept.timed(times_us, status="revoked", **ON_A_CARD)
    ran = nbxtune("export", "keyless", "--format", "triton-cache", "--out", cache, expect=1)
    assert "it is revoked" in ran.err and "Removed 1 result " in ran.out
    shutil.rmtree(project.store)
    project.store.mkdir()
    nbxtune("export", "--format", "triton-cache", "--out", cache)
    assert list(cache.glob("*/*.autotune.json")) == [others]


def test_a_winner_of_the_authors_list_is_delivered_as_it_is(project, nbxtune, swept):
    (entry,) = swept.timed({("keyless", 64): {16: 10, 32: 11}}, **ON_A_CARD)
    # As `grid: auto` stores it: with a value that the host passes, and after a tie with a faster runner-up.
    timing = replace(entry.timing, runner_up_us=9.9)
    store_of(project.store, replace(entry, config={"BLOCK": 16, "n": 64}, timing=timing))
    ran = nbxtune("export", "--format", "triton-cache", "--out", "cache")
    (results,) = project.folder.glob("cache/*/*.autotune.json")
    assert "Triton gets" not in ran.err
    assert json.loads(results.read_text())["configs_timings"][0][0]["kwargs"] == {"BLOCK": 16}


def test_changed_code_and_other_cards_are_left_out(project, nbxtune, swept):
    times_us = {("double", 64): {32: 10, 16: 20}}
    export = "export", "--format", "triton-cache", "--out", "cache"
    swept.timed(times_us, device="cpu-interpreter")
    assert "from a rehearsal" in nbxtune(*export, expect=2).err
    swept.timed(times_us, **ON_A_CARD)
    project.edit("doubling.py", "n < 100", "n < 101")
    assert "its kernel changed" in nbxtune(*export, expect=2).err
    assert not list(project.folder.glob("cache/*/*.autotune.json"))
