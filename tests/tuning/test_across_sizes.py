"""A winner loses to the program's own config nowhere in its key."""

import itertools
import random
import sys

import pytest

from nbxtune.model.estimate import Estimate
from nbxtune.model.trials import Survey
from nbxtune.rules.across_sizes import TimedLaunch, choose
from tests.fake_device import FakeRunner, kernel


@pytest.mark.parametrize("can_split", [True, False])
def test_what_is_served_at_a_timed_launch_is_as_fast_as_the_programs_own(can_split):
    rng, splits = random.Random(0), 0
    for _ in range(500):
        own = ["a", "b"] if can_split else ["a"]
        launches = [
            TimedLaunch({"n": n}, {name: Estimate(rng.choice([90, 100, 101, 120]), 0.1) for name in "abcd"})
            for n in rng.sample(range(1, 5000), 4)
        ]
        finalists = sorted("abcd", key=lambda name: launches[0].times[name].us)
        winner, ranges = choose(launches, finalists, own, can_split=can_split)
        splits += bool(ranges)
        for each in launches:
            served = {part.config for part in ranges if part.low <= each.sizes["n"] <= part.high} or {winner}
            assert len(served) == 1
            assert not any(each.times[a].beats(each.times[b]) for a, b in itertools.product(own, served))
    assert bool(splits) == can_split


@pytest.mark.parametrize(("third_us", "winner", "split"), [(201, 3, []), (290, 2, [(0, 127, 1)])])
def test_a_key_is_split_only_if_no_fast_config_suits_all_of_it(
    project, nbxtune, fake, monkeypatch, third_us, winner, split
):
    own, guessed = ({"BLOCK": 1},), ({"BLOCK": 2}, {"BLOCK": 3})
    monkeypatch.setattr(FakeRunner, "propose", lambda *_: Survey(own[0], own, guessed=guessed))
    fake.time_us = lambda shape, config: (
        {1: 300, 2: 200, 3: third_us} if shape["n"] == 128 else {1: 150, 2: 180, 3: 149}
    )[config["BLOCK"]]
    auto = kernel(kernel="sound.py:axpy_kernel", grid="auto", shapes={"n": 128}, buckets={"n": "pow2"})
    nbxtune("sweep", project.campaign(k=auto))
    (entry,) = project.entries()
    found = [(each["low"], each["high"], each["config"]["BLOCK"]) for each in entry["timing"]["split"]]
    assert (entry["config"]["BLOCK"], found) == (winner, split)


@pytest.mark.parametrize(("draws", "winner"), [(1, 1), (4, 2)])
def test_a_config_that_one_draw_flatters_loses_on_several(project, nbxtune, fake, monkeypatch, draws, winner):
    seeds, sample = {}, FakeRunner.sample

    def by_draw(runner, workload, trials, order):
        is_first = seeds.setdefault(workload.seed, len(seeds)) == 0
        fake.times_us = {1: 80 if is_first else 130, 2: 100}
        return sample(runner, workload, trials, order)

    monkeypatch.setattr(FakeRunner, "sample", by_draw)
    nbxtune("sweep", project.campaign(k=kernel(1, 2, draws=draws)))
    assert project.entries()[0]["config"] == {"BLOCK": winner} and len(seeds) == draws


@pytest.mark.triton
def test_prefill_and_decode_of_one_key_each_get_their_config(project, device):
    project.write(
        "app.py",
        """
        import library, sys, torch, triton, triton.language as tl
        from pace import dawdle, detour

        configs = [triton.Config({"FOR_DECODE": each}) for each in (0, 1)]

        @triton.autotune(configs, key=[], do_bench=library.no_benchmark)
        @triton.jit
        def kernel(x, out, steps, FOR_DECODE: tl.constexpr):
            at = tl.program_id(0) * 16 + tl.arange(0, 16)
            steps = tl.where((tl.num_programs(0) < 3) == FOR_DECODE, 0, steps)
            tl.store(out + at, dawdle(tl.load(x + at), steps))

        for rows in map(int, sys.argv[1:]):
            x = torch.randn(rows, 16, device=library.DEVICE)
            kernel[(rows,)](x, torch.empty_like(x), detour(x))
            print(kernel.best_config.kwargs["FOR_DECODE"], end="")
        """,
    )
    project.run("tune", "--", sys.executable, "app.py", 9, 1)
    env = {"TRITON_INTERPRET": "1" if device == "cpu" else "0"}
    ran = project.run("run", "--", sys.executable, "app.py", 1, 12, 2, 9, env=env)
    assert ran.out == "1010" and "4 hits, 0 misses" in ran.err
    assert "x.shape[0] is from 0 to 8" in " ".join(project.invoke("show-store", "-v").out.split())


@pytest.mark.gpu
@pytest.mark.triton
def test_a_winner_is_timed_at_sizes_of_its_bucket_that_no_launch_had(project):
    project.write(
        "app.py",
        """
        import sys, torch, triton, triton.language as tl
        from pace import dawdle, detour

        @triton.jit
        def kernel(x, out, n, steps):
            at = tl.program_id(0) * 256 + tl.arange(0, 256)
            steps = tl.where((tl.extra.cuda.num_warps() == 4) == (n == 4096), steps, 0)
            tl.store(out + at, dawdle(tl.load(x + at, mask=at < n), steps), mask=at < n)

        for n in map(int, sys.argv[1:]):
            x = torch.randn(n, device="cuda")
            print(kernel[(triton.cdiv(n, 256),)](x, torch.empty_like(x), n, detour(x)).metadata.num_warps)
        """,
    )
    project.run("tune", "--", sys.executable, "app.py", 4096)
    ran = project.run("run", "--", sys.executable, "app.py", 4096, 3000)
    at_4096, at_3000 = ran.out.split()
    assert at_4096 != "4" == at_3000 and "2 hits, 0 misses" in ran.err


@pytest.mark.triton
@pytest.mark.parametrize(("blocks", "would_miss"), [((16, 32), False), ((16,), True)])
def test_tune_predicts_no_miss_where_the_kernels_own_list_steps_in(project, blocks, would_miss):
    project.write(
        "app.py",
        f"""
        import library, torch, triton, triton.language as tl

        configs = [triton.Config({{"BLOCK": each}}) for each in {blocks}]

        @triton.autotune(configs, key=[], do_bench=library.no_benchmark)
        @triton.jit
        def kernel(x, out, n, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + at, tl.load(x + at, mask=at < n), mask=at < n)

        for n in (50, 100):
            x = torch.randn(n, device=library.DEVICE)
            kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, torch.empty_like(x), n)
        """,
    )
    outside_the_proof = (
        "from nbxtune.capture import gains; gains._why_not_served = lambda *_: 'n is unproven'\n"
        "from nbxtune.__main__ import main; main()"
    )
    tuned = project.run(
        "tune", "--", sys.executable, "app.py", command=[sys.executable, "-c", outside_the_proof]
    )
    assert ("would miss" in tuned.out) == would_miss
