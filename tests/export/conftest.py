"""An autotuned kernel, swept for real, whose entries and journal then get the times that a test needs."""

import shutil
from dataclasses import replace

import pytest

from nbxtune.model.events import CandidateResult, KeyFinished, Outcome
from nbxtune.model.verdicts import Verdict
from nbxtune.store.entry import SearchRecord, join_marks, mark
from nbxtune.store.store import Store
from tests.built import run_of, store_of
from tests.support import Project

LIBRARY = """
    import torch
    import triton
    import triton.language as tl


    def prune(configs, arguments, **_):
        return [config for config in configs if config.kwargs["BLOCK"] <= 2 * arguments["n"]]


    @triton.autotune(
        [triton.Config({"BLOCK": block}) for block in (16, 32, 64, 128)],
        key=["n"],
        prune_configs_by={"early_config_prune": prune},
    )
    @triton.jit
    def double_kernel(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = (at < n) & ((BLOCK != 64) | (n < 100))
        tl.store(out + at, 2 * tl.load(x + at, mask=inside), mask=inside)


    @triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 32)], key=[])
    @triton.jit
    def keyless_kernel(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)


    def launch(kernel, x):
        out, n = torch.empty_like(x), len(x)
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
        return out


    def double(x):
        return launch(double_kernel, x)


    def keyless(x):
        return launch(keyless_kernel, x)


    def doubled(x):
        return 2 * x
"""


class Swept:
    """`double` has keys that end at n = 40, 64 and 128, and its BLOCK=64 is wrong on the last."""

    def __init__(self, project):
        self.project = project
        self.entries = {
            (each.key.kernel.partition("/")[2], each.proof.shapes[0]["n"]): each
            for each in Store(project.store).list().entries
        }

    def timed(self, times_us, **changes):
        """`times_us` gives each key's times by BLOCK. The other keys are dropped."""
        for folder in (self.project.store, runs := self.project.folder / "results" / "runs"):
            shutil.rmtree(folder, ignore_errors=True)
        entries, events = [], []
        for key, times in times_us.items():
            configs = [{"BLOCK": block} for block in sorted(times, key=times.get)]
            entry = replace(self.entries[key], config=configs[0], time_us=min(times.values()), **changes)
            timing = replace(entry.timing, runner_up=configs[1], runner_up_us=times[configs[1]["BLOCK"]])
            search = SearchRecord("exhaustive", tried=join_marks(map(mark, configs)))
            entries.append(entry := replace(entry, timing=timing, search=search))
            raced = (CandidateResult(c, Verdict.BEATEN, samples_us=(times[c["BLOCK"]],)) for c in configs)
            events.append(KeyFinished(entry.as_result(Outcome.TUNED), {}, tuple(raced)))
        store_of(self.project.store, *entries)
        run_of(runs, events)
        return entries


@pytest.fixture(scope="session")
def swept_once(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("swept"))
    project.write("doubling.py", LIBRARY)
    kernels = {
        name: {
            "kernel": f"doubling.py:{name}_kernel",
            "call": f"doubling.py:{name}",
            "reference": "doubling.py:doubled",
            "inputs": {"x": ["n"]},
            "values": "declared",
            "shapes": {"n": sizes},
            "buckets": {"n": [33, 40, 63, 64, 127, 128]},
            "grid": {"BLOCK": [32]},
            "where": "BLOCK <= 4 * n",
        }
        for name, sizes in {"double": [40, 64, 128], "keyless": [64, 128]}.items()
    }
    project.run("sweep", project.campaign(**kernels))
    return project.folder


@pytest.fixture
def swept(swept_once, project):
    shutil.copytree(swept_once, project.folder, dirs_exist_ok=True)
    return Swept(project)
