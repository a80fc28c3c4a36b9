"""A guided search makes a small key's inputs once, however often the key comes back to the card."""

import pytest

pytestmark = pytest.mark.triton

KERNELS = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, n, BLOCK: tl.constexpr, VARIANT: tl.constexpr, FLAWED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, (2 + (VARIANT == FLAWED)) * tl.load(x + at, mask=at < n), mask=at < n)

def call(x):
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), 16, 0, FLAWED)
    return out

def reference(x):
    with open("references", "a") as log:
        print(len(x), float(x[0]), file=log)
    return 2 * x
"""


def sweep(project, flawed):
    project.write("kernels.py", f"{KERNELS}\nFLAWED = {flawed}\n")
    code = {name: f"kernels.py:{name}" for name in ("kernel", "call", "reference")}
    grid = {"BLOCK": [16, 32, 64, 128, 256], "VARIANT": [0, 1, 2, 3, 4, 5]}
    fields = {"inputs": {"x": ["n"]}, "shapes": {"n": [200, 300]}, "grid": grid, "values": "declared"}
    return project.invoke("sweep", project.campaign(k=code | fields), "--search", "guided", "--jobs", 1)


def test_the_reference_runs_once_on_each_set_of_inputs(project):
    ran = sweep(project, -1)
    runs = (project.folder / "references").read_text().splitlines()
    assert len(runs) == len(set(runs))
    # More than the first batch of eight.
    assert all(key["result"]["verdicts"]["beaten"] > 8 for key in ran.finished)


def test_wrong_configs_are_still_found(project):
    for key in sweep(project, 3).finished:
        tried = [each for each in key["candidates"] if each["verdict"] != "untried"]
        assert all((each["verdict"] == "screen") == (each["config"]["VARIANT"] == 3) for each in tried)
        assert key["result"]["verdicts"]["screen"]
