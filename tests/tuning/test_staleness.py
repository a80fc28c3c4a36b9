"""What makes an entry stale, what leaves it alone, and which store a command uses."""

import json
import shutil
import socket

import pytest

from tests.support import axpy

pytestmark = pytest.mark.triton

REHEARSE = ("--device", "cpu")
PARTS = """
import sound, torch

def call(x, y):
    return sound.axpy(x, y)

def make(n, dtype):
    return {"x": torch.randn(n, dtype=dtype), "y": torch.ones(n, dtype=dtype)}

def reference(x, y):
    return 2 * x + y

def check(inputs, result):
    return sound.residual(inputs, result)
"""
PICKY = """
import os, sound

def call(x, y):
    if os.path.exists("refuse"):
        raise NotImplementedError("not today")
    return sound.axpy(x, y)
"""
NOTING = """

def reference(x, y):
    with open("seen", "a") as seen:
        print(float(x[0]), file=seen)
    return 2 * x + y
"""


def one_config(**fields):
    return axpy(grid={"BLOCK": 128}, default={"BLOCK": 128}, **fields)


def test_each_part_of_a_proof_makes_it_stale_and_a_move_to_another_file_does_not(project):
    project.write("parts.py", PARTS)
    kernels = {
        "call": one_config(call="parts.py:call"),
        "made": one_config(inputs="parts.py:make"),
        "reference": one_config(reference="parts.py:reference"),
        "check": one_config(reference=None, check="parts.py:check", tolerance=0.1),
        **{name: one_config() for name in ("declared", "tolerance", "moved")},
    }
    project.invoke("sweep", project.campaign(**kernels), *REHEARSE)
    stored = project.snapshot()

    project.edit("parts.py", "sound.axpy(x, y)", "sound.axpy(x=x, y=y)")
    project.edit("parts.py", "torch.ones", "torch.zeros")
    project.edit("parts.py", "2 * x + y", "y + 2 * x")
    project.edit("parts.py", "inputs, result)\n", "inputs, result) * 2\n")
    shutil.copy(project.folder / "sound.py", project.folder / "elsewhere.py")
    kernels["declared"]["inputs"] = {"x": ["n"], "y": {"shape": ["n"], "fill": "ones"}}
    kernels["tolerance"]["tolerance"] = 0.01
    for field in ("kernel", "call", "reference"):
        kernels["moved"][field] = kernels["moved"][field].replace("sound", "elsewhere")
    project.campaign(**kernels)

    listed = project.invoke("show-store", "--json").json["entries"]
    assert [entry["status"] for entry in listed] == ["certified"] * 7 and project.snapshot() == stored

    ran = project.invoke("certify", *REHEARSE)
    changed = {"call": "call", "made": "inputs", "declared": "inputs", "tolerance": "tolerance"}
    changed |= {"reference": "oracle", "check": "oracle"}
    assert sorted(line.split(" ", 1)[1].partition(",")[0] for line in ran.lines("STALE")) == sorted(
        f"c/{kernel}: its {part} changed" for kernel, part in changed.items()
    )
    outcomes = {event["result"]["kernel"]: event["result"]["outcome"] for event in ran.finished}
    assert outcomes == {"c/moved": "held", **{f"c/{kernel}": "renewed" for kernel in changed}}


def test_a_store_moves_with_its_campaign_and_each_proof_draws_new_inputs(project):
    project.write("old/noting.py", NOTING)
    shutil.copy(project.folder / "sound.py", project.folder / "old")
    kernel = one_config(reference="noting.py:reference", dtype="fp32", values="declared")
    campaign = project.campaign("old/c.yaml", k=kernel)
    seen = project.folder / "seen"

    # `--store` goes before NBXTUNE_STORE, which every command here is given.
    project.invoke("sweep", campaign, *REHEARSE, "--store", "old/tuned", "--out", "logs", "--seed", 1)
    assert not project.entries() and not (project.folder / "results").exists()
    assert {"journal.jsonl", "results.json"} <= {file.name for file in project.folder.glob("logs/*/*")}
    swept = seen.read_text().split()
    assert len(set(swept)) == 2, "one draw for the race, and one for the proof"

    project.store = (project.folder / "old").rename(project.folder / "new") / "tuned"
    ((text, _),) = (stored := project.snapshot()).values()
    assert json.loads(text)["campaign"] == "../c.yaml"
    assert f'"{socket.gethostname()}' not in text.decode() and str(project.folder) not in text.decode()

    seen.unlink()
    certified = project.invoke("certify", *REHEARSE, "--store", project.store)
    lines = certified.out.splitlines()
    assert lines[0].startswith("[AUTOTUNE_DEVICE]") and "1 held" in lines[-1]
    assert set(seen.read_text().split()).isdisjoint(swept)

    seen.unlink()
    again = project.invoke("sweep", "new/c.yaml", *REHEARSE, "--store", project.store, "--fresh", "--seed", 1)
    assert set(seen.read_text().split()) == set(swept)
    assert again.verdicts() == {128: "won"} and project.snapshot() == stored


def test_certify_leaves_another_devices_entry_and_another_tritons_wrong_one_alone(project):
    project.invoke("sweep", project.campaign(k=one_config()), *REHEARSE)
    (file,) = project.entry_files()
    entry, ours = json.loads(file.read_text()), file.parents[2]
    for folder, change in (
        (project.store / "Other" / ours.name, {"device": "Other"}),
        (ours.with_name("triton-3-0-0"), {"triton": "3.0.0"}),
    ):
        project.write(folder / file.relative_to(ours), json.dumps({**entry, **change}))
    file.unlink()
    stored = project.snapshot()
    project.edit("sound.py", "    return out\n", "    return out * 1.1\n")
    ran = project.invoke("certify", *REHEARSE, expect=1)
    (failed,) = ran.lines("FAILED")
    assert "not carried over: wrong result" in failed and project.snapshot() == stored

    shutil.rmtree(ours.parent)
    assert "Nothing to certify" in project.invoke("certify", *REHEARSE, expect=2).err


def test_a_winner_that_is_refused_one_day_is_stale_until_it_builds_again(project):
    project.write("picky.py", PICKY)
    rules = {"refusals": ["builtins:NotImplementedError"]}
    project.invoke("sweep", project.campaign(rules=rules, k=one_config(call="picky.py:call")), *REHEARSE)
    refusing = project.write("refuse", "")
    ran = project.invoke("certify", *REHEARSE, expect=1)
    assert "refused" in ran.lines("STALE")[0] and not ran.lines("REVOKED")
    assert [entry["status"] for entry in project.entries()] == ["stale"]

    refusing.unlink()
    assert "1 renewed" in project.invoke("certify", *REHEARSE).lines("SUMMARY")[0]
