"""What becomes of stored winners when their campaign or their code is edited."""

import pytest

from tests.support import axpy

HOST_CODE = """
import library, os, torch

def run(x):
    out = torch.zeros_like(x)
    library.scale_kernel[(1,)](x, out, x.numel(), False, 64)
    return out

def spoilt(x, config):
    return library.scale_by_config(x, config) + os.path.exists(f"spoil-{config['BLOCK']}")
"""


@pytest.fixture
def project(project):
    project.write("host.py", HOST_CODE)
    project.environment["TRITON_INTERPRET"] = "1"
    return project


def sweep(project, *flags, expect=0, **fields):
    """A config is right if its BLOCK holds all of x."""
    kernel = {
        "kernel": "library.py:scale_kernel",
        "call": "host.py:run",
        "reference": "library.py:scaled",
        "inputs": {"x": ["n"]},
        "shapes": {"n": 16},
        "grid": {"BLOCK": 16},
    }
    return project.invoke(
        "sweep", project.campaign(k=kernel | fields), "--device", "cpu", *flags, expect=expect
    )


def standing(project):
    return sorted((entry["status"], *entry["config"].values()) for entry in project.entries())


def test_those_that_a_winner_had_beaten_come_back_when_it_is_revoked(project):
    fields = {"call": "host.py:spoilt", "grid": {"BLOCK": [16, 32]}, "key": ["tag"]}
    sweep(project, shapes={"n": 16, "tag": 0}, **fields)
    ((_, first),) = standing(project)
    project.write(f"spoil-{first}", "")
    ran = sweep(project, shapes={"n": [16, 5], "tag": 0}, **fields)
    assert len(ran.lines("REVOKED")) == 1 and standing(project) == [("certified", 48 - first)]


def test_a_winner_that_where_rules_out_is_not_served_or_renewed(project):
    sweep(project)
    ran = sweep(project, grid={"BLOCK": [8, 16]}, where="BLOCK < 16", expect=1)
    assert "`where` rules out its winner" in ran.lines("STALE")[0]
    assert "rules out its winner" in project.invoke("certify", "--device", "cpu", expect=1).lines("FAILED")[0]
    assert standing(project) == [("stale", 16)]


def test_a_key_whose_largest_size_changed_is_raced_again(project):
    fields = {"buckets": {"n": [16]}, "grid": {"BLOCK": [16, 32]}}
    sweep(project, shapes={"n": 1}, **fields)
    assert len(sweep(project, shapes={"n": 16}, **fields).verdicts()) == 2
    assert [entry["proof"]["shapes"][0] for entry in project.entries()] == [{"n": 16}]


def test_certify_reports_a_revoked_key_and_leaves_the_one_that_it_replaced(project):
    sweep(project, shapes={"n": 16, "tag": 0})
    sweep(project, shapes={"n": 16, "tag": 0}, key=["tag"])
    sweep(project, shapes={"n": [16, 32], "tag": 0}, key=["tag"], expect=1)
    assert "revoked" in project.invoke("certify", "--device", "cpu", expect=1).lines("FAILED")[0]
    assert standing(project) == [("revoked", 16), ("stale", 16)]


def test_a_renamed_kernel_is_served_and_a_renamed_parameter_is_not_renewed(project):
    project.invoke("sweep", project.campaign(k=axpy()), "--device", "cpu")
    project.edit("sound.py", "def axpy_kernel", "def renamed_kernel")
    project.edit("sound.py", "def axpy_into", "axpy_kernel = renamed_kernel\n\n\ndef axpy_into")
    assert "1 current" in project.invoke("sweep", "c.yaml", "--device", "cpu").lines("SUMMARY")[0]
    launch = "sound.axpy(torch.ones(100).half(), torch.ones(100).half())"
    project.python(f"import nbxtune, sound, torch; nbxtune.serve('error'); {launch}")

    for file in ("sound.py", "c.yaml"):
        project.edit(file, "BLOCK", "WIDTH")
    (failed,) = project.invoke("certify", "--device", "cpu", expect=1).lines("FAILED")
    assert "sets BLOCK, which the kernel no longer has" in failed
