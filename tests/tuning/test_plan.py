"""`plan` runs the real compiler with no card, so the compile pool's rules are tested on every machine."""

import pytest

from nbxtune.devices.discovery import triton_version
from tests.support import REPOSITORY, hazards

pytestmark = pytest.mark.triton


def configs_of(ran, kernel):
    found = next(each for each in ran.json["kernels"] if each["kernel"].endswith(kernel))
    return {" ".join(map(str, config["config"].values())): config for config in found["configs"]}


def product(*configs):
    return {
        "kernel": "hazards.py:tile_product_kernel",
        "call": "hazards.py:tile_product",
        "reference": "torch:matmul",
        "inputs": {"a": [128, "K"], "b": ["K", 128]},
        "shapes": {"K": [1024, 2048]},
        "dtype": "fp16",
        "configs": list(configs),
    }


def test_the_compilers_failures_are_told_apart(project):
    configs = [{"HAZARD": name} for name in ("none", "typo", "abort")]
    configs += [{"HAZARD": "none", "BLOCK": block} for block in (100, 2048)] + [
        {"HAZARD": "none", "num_warps": 3}
    ]
    campaign = project.campaign(
        k=hazards(grid=None, configs=configs),
        p=product({"DEPTH": 32}, {"DEPTH": 256, "num_stages": 5}, {"DEPTH": 32, "maxnreg": 48}),
    )
    # A campaign of its own, so that a busy machine cannot take the other compiles past this limit.
    hurried = project.campaign("d.yaml", rules={"compile_timeout": 1}, endless=hazards("endless_compile"))
    cache = {"TRITON_CACHE_DIR": str(project.folder / "cache")}
    ran = project.run("plan", campaign, hurried, "--target", "sm_90", "--json", env=cache, expect=3)
    verdicts = {
        name: c["exclusion"] and c["exclusion"]["verdict"] for name, c in configs_of(ran, "/k").items()
    }
    assert verdicts == {
        "none": None,
        "typo": "fault",
        "abort": "fault",
        **dict.fromkeys(("none 100", "none 2048", "none 3"), "refused"),
    }
    assert configs_of(ran, "/endless")["endless_compile"]["exclusion"]["verdict"] == "slow"
    fits, too_deep, starved = configs_of(ran, "/p").values()
    assert fits["shared_bytes"] > 0 and fits["registers"] > 48 and fits["spill_bytes"] == 0
    assert too_deep["exclusion"]["reason"] == "out of shared memory"
    assert starved["spill_bytes"] or starved["exclusion"]["reason"] == "the assembler failed"
    assert (ran.json["kernels"][1]["candidates"], ran.json["kernels"][1]["binaries"]) == (6, 3)
    assert all(len(line) < 400 for line in ran.err.splitlines()) and not project.processes()


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_other_cards_are_compiled_for(project, target):
    ran = project.invoke("plan", project.campaign(p=product({"DEPTH": 32})), "--target", target, "--json")
    assert ran.json["target"] == target and configs_of(ran, "/p")["32"]["registers"] > 0


def test_what_triton_would_refuse_at_load_is_refused_at_compile(project):
    wide = {**product({"DEPTH": 16, "num_stages": 1, "num_warps": 8}), "shapes": {"K": 1024}}
    wide["inputs"] = {"a": [512, "K"], "b": ["K", 512]}
    campaign = project.campaign(wide=wide, p=product({"DEPTH": 32}, {"DEPTH": 32, "num_warps": 64}))
    ran = project.invoke("plan", campaign, "--target", "sm_100", "--json", expect=1)
    fits, too_many_warps = configs_of(ran, "/p").values()
    assert not fits["exclusion"] and too_many_warps["exclusion"]["reason"] == "out of threads"
    (too_wide,) = configs_of(ran, "/wide").values()
    # Triton 3.6 cannot compile such a tile at all.
    reason = "a compiler pass failed" if triton_version().startswith("3.6") else "out of tensor memory"
    assert too_wide["exclusion"]["reason"] == reason


def test_the_super_resolution_campaign_is_counted_without_compiling(project):
    cache = project.folder / "cache"
    ran = project.run(
        "plan", REPOSITORY / "campaigns/sr.yaml", "--json", env={"TRITON_CACHE_DIR": str(cache)}
    )
    kernels = ran.json["kernels"]
    assert sum(kernel["keys"] for kernel in kernels) >= 80
    assert all(0 < k["binaries"] < k["candidates"] and k["peak_bytes"] and not k["problems"] for k in kernels)
    assert not list(cache.rglob("*.cubin"))
