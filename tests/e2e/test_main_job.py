"""Sweep, certify, list and look up, as a user would."""

import os
import pty
import re

import pytest

from tests.conftest import HAS_GPU
from tests.support import REPOSITORY, axpy

CAMPAIGNS = REPOSITORY / "campaigns"
REHEARSE = ("--device", "cpu")


@pytest.mark.triton
def test_the_bundled_campaigns_are_swept_certified_and_listed(project):
    campaigns = sorted(CAMPAIGNS.glob("*.yaml"))
    swept = project.run("sweep", *campaigns, *REHEARSE, cold=True)
    lines = swept.out.splitlines()
    assert lines[0].startswith("[AUTOTUNE_DEVICE] cpu-interpreter") and lines[-1].startswith(
        "[AUTOTUNE_SUMMARY]"
    )
    assert "\x1b" not in swept.out and f"Store: {project.store}" in lines
    assert all(len(line) <= 80 for line in lines if not line.startswith(("[AUTOTUNE", "Store:")))
    assert len(swept.lines("WINNER")) == len(project.entries()) >= 18

    stored = project.snapshot()
    assert "nothing was timed" in project.run("sweep", *campaigns, *REHEARSE).lines("SUMMARY")[0]
    certified = project.run("certify", "--json", *REHEARSE).json
    assert [key["outcome"] for key in certified["keys"]] == ["held"] * len(stored)
    assert project.snapshot() == stored

    listed = project.run("show-store", "sr", "--json").json["entries"]
    assert {entry["kernel"] for entry in listed} >= {"sr/conv2d", "sr/linear", "sr/avg_pool2d"}
    assert all(0 < e["proof"]["deviation"] <= e["proof"]["tolerance"] for e in listed)
    assert {(entry["status"], entry["device"]) for entry in listed} == {("certified", "cpu-interpreter")}
    assert "sizes    M=70" in project.run("show-store", "linear", "-v").out
    assert not any(b'"/' in text for text, _ in stored.values())


def test_python_sweeps_and_looks_up(project):
    project.campaign("gate.yaml", k=axpy(shapes={"n": 96}, buckets={"n": "pow2"}, where="n % 4 == 0"))
    ran = project.python(
        """
        import io, os, sys
        import nbxtune
        assert not {"torch", "triton", "rich", "yaml", "pydantic", "typer", "psutil"} & set(sys.modules)
        del os.environ["NBXTUNE_STORE"]
        nbxtune.set_store("elsewhere")
        assert nbxtune.lookup("gate/k", dtype="fp16", n=68, default=None) is None
        (key,) = nbxtune.sweep("gate.yaml", console=io.StringIO()).keys
        assert nbxtune.lookup("gate/k", dtype="half", n=68) == key.config
        assert nbxtune.certify(console=io.StringIO()).exit_code == 0
        nbxtune.set_miss_explainer(lambda kernel, key, gb: f"Ask about {kernel} {key} {gb > 0}.")
        for n in (69, 132):
            try:
                nbxtune.lookup("gate/k", dtype="fp16", n=n)
            except nbxtune.KeyNotCertified as miss:
                print(miss)
        """
    )
    unproven, outside = ran.lines("MISS")
    assert "proven only where n % 4 == 0" in unproven
    assert "1 key of this kernel: fp16 n=65..128" in outside
    assert outside.endswith("Ask about gate/k {'dtype': 'fp16', 'n': 132} True.")


def test_a_terminal_gets_colour_and_a_bar_with_the_time_left(project):
    reader, terminal = pty.openpty()
    campaign = project.campaign(k=axpy(shapes={"n": [100, 200, 300]}))
    with project.start("sweep", campaign, stdout=terminal, env={"TERM": "xterm", "COLUMNS": "80"}) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):
            while True:
                shown += os.read(reader, 4096)
    os.close(reader)
    assert process.returncode == 0
    assert re.search(rb"\d/3 keys.*left", shown) and b"\x1b[32m[AUTOTUNE_WINNER]" in shown


def test_json_keeps_standard_output_to_itself(project):
    project.write("chatty.py", "from sound import axpy\nprint('hello from an import')\n")
    ran = project.run("sweep", project.campaign(k=axpy(call="chatty.py:axpy")), "--json")
    assert ran.json["exit_code"] == 0 and ran.json["keys"][0]["config"]["BLOCK"] in (64, 128)
    assert ran.err.startswith("[AUTOTUNE_DEVICE]") and "hello" not in ran.text
    assert project.run("sweep", "missing.yaml", "--json", expect=2).json["exit_code"] == 2


@pytest.mark.triton
def test_bf16_is_skipped_with_a_word_in_a_rehearsal(project):
    ran = project.run("sweep", project.campaign(k=axpy(dtype=["bf16", "fp16"])), *REHEARSE)
    assert "Skipped c/k bf16" in ran.out and "computes bf16 wrongly" in ran.out
    assert not ran.lines("SCREEN") and [entry["dtype"] for entry in project.entries()] == ["fp16"]


def test_a_key_too_big_for_the_interpreter_points_to_rehearsal(project):
    hurry = project.at_startup("import nbxtune.tuning.tune_key as contest; contest._LEAST_REHEARSAL_S = 2")
    kernel = axpy(shapes={"n": 2**14}, grid={"BLOCK": 64, "num_warps": list(range(100))})
    ran = project.run(
        "sweep", project.campaign(rules={"launch_timeout": 2}, k=kernel), *REHEARSE, env=hurry, expect=None
    )
    assert ran.code in (1, 3) and "`rehearsal:`" in (ran.lines("FAILED") + ran.lines("FAULT"))[0]


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a card")
def test_a_card_that_is_missing_or_unusable_is_never_a_rehearsal(project):
    campaign = project.campaign(k=axpy())
    assert "no GPU is visible" in project.run("sweep", campaign, "--device", "cuda", expect=2).err
    dead_card = project.at_startup(
        "import nbxtune.devices.discovery as d; d._installed_backend = lambda: 'nvidia'"
    )
    assert "unusable" in project.run("sweep", campaign, env=dead_card, expect=3).lines("FAULT")[0]
    assert not project.entries()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--only", "axxpy"], "Did you mean 'c/axpy'"),
        (["--only", "axpy n=7"], "Its keys are like 'c/axpy fp16 n=100'"),
        (["--budget", "soon"], "--budget"),
        (["--device", "tpu"], "Use auto"),
        (["--config", "BLOCK"], "is not a config"),
        (["--replay", "sound.py"], "Cannot replay"),
        (["--store", "sound.py"], "is a file"),
        (["--store", "/proc/store"], "Cannot write to the store"),
        (["--out", "/proc/runs"], "Name another place with --out"),
    ],
)
def test_bad_flags_exit_2(project, flags, complaint):
    assert complaint in project.run("sweep", project.campaign(axpy=axpy()), *flags, expect=2).err
    assert not project.processes()


def test_an_empty_store_lists_without_torch_and_has_nothing_to_certify(project):
    no_torch = project.at_startup("import sys; sys.modules['torch'] = None")
    assert project.run("show-store", "--json", env=no_torch).json["entries"] == []
    assert "0 entries" in project.run("show-store", env=no_torch).out
    assert "Nothing to certify" in project.run("certify", expect=2).err
