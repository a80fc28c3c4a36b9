"""An entry's life: current, extended, stale, renewed, revoked, replaced and carried over."""

import json

import pytest

from tests.support import axpy, hazards


def outcomes(ran):
    return [event["result"]["outcome"] for event in ran.finished]


def rewrite(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def test_only_newcomers_race_the_stored_winner(project):
    project.invoke("sweep", project.campaign(k=axpy(grid={"BLOCK": [16, 32, 64]})))
    winner = project.entries()[0]["config"]["BLOCK"]
    ran = project.invoke("sweep", project.campaign(k=axpy(grid={"BLOCK": [16, 32, 64, 256]})))
    assert set(ran.verdicts()) == {winner, 256}
    assert outcomes(project.invoke("sweep", project.campaign(k=axpy(grid={"BLOCK": [32, 256]})))) == [
        "current"
    ]


@pytest.mark.triton
def test_moving_code_is_no_change_but_editing_it_is(project):
    campaign = project.campaign(k=axpy(shapes={"n": [100, 200]}))
    project.invoke("sweep", campaign)
    project.edit("sound.py", "def _over(n):", '# Moved down.\n\n\ndef _over(n):\n    """Now documented."""')
    assert outcomes(project.invoke("sweep", campaign)) == ["current"] * 2

    project.edit("sound.py", "inside = at < n\n", "inside = n > at\n")
    ran = project.invoke("sweep", campaign, "--only", "k n=100")
    assert "its kernel changed, so 2 entries are stale" in ran.lines("STALE")[0]
    assert [entry["status"] for entry in project.entries()] == ["certified", "stale"]
    assert (
        project.python("import nbxtune; print(nbxtune.lookup('c/k', n=200, default='miss'))").out == "miss\n"
    )
    assert sorted(outcomes(project.invoke("certify"))) == ["held", "renewed"]
    assert {entry["status"] for entry in project.entries()} == {"certified"}


def test_certify_revokes_a_wrong_winner_but_not_for_a_fault(project):
    campaign = project.campaign(k=axpy())
    project.invoke("sweep", campaign)
    project.edit("sound.py", "    return out\n", "    return out / 0 if 1 / 0 else out\n")
    assert project.invoke("certify", expect=3).lines("FAULT")
    assert project.entries()[0]["status"] == "stale"

    project.edit("sound.py", "out / 0 if 1 / 0 else out", "out * 1.1")
    assert "wrong result" in project.invoke("certify", campaign, expect=1).lines("REVOKED")[0]
    assert project.entries()[0]["status"] == "revoked"
    assert "revoked" in project.invoke("show-store").out

    project.edit("sound.py", "out * 1.1", "out")
    assert outcomes(project.invoke("sweep", campaign)) == ["tuned"]


def test_a_changed_bucket_rule_leaves_no_two_entries_serving_one_size(project):
    project.invoke("sweep", project.campaign(k=axpy(shapes={"n": [40, 100]}, buckets={"n": "pow2"})))
    project.invoke("sweep", project.campaign(k=axpy(shapes={"n": 100}, buckets={"n": {"step": 16}})))
    assert outcomes(project.invoke("certify")) == ["held"] * 2
    statuses = {tuple(entry["key"]["n"]): entry["status"] for entry in project.entries()}
    assert statuses == {(33, 64): "certified", (65, 128): "stale", (97, 112): "certified"}


def test_an_unreadable_entry_is_named_hides_no_other_and_is_never_overwritten(project):
    campaign = project.campaign(k=axpy(shapes={"n": [100, 200, 300]}))
    project.invoke("sweep", campaign)
    damaged, newer, _ = project.entry_files()
    damaged.write_text(damaged.read_text()[:200])
    rewrite(newer, format=99)
    before = damaged.read_bytes(), newer.read_bytes()

    listed = project.invoke("show-store", "--json")
    assert len(listed.json["entries"]) == 1 and damaged.name in listed.err and "Upgrade nbxtune" in listed.err
    assert len(project.invoke("sweep", campaign, "--fresh", expect=1).lines("FAILED")) == 2
    assert outcomes(project.invoke("certify", expect=1)) == ["held"]
    assert (damaged.read_bytes(), newer.read_bytes()) == before


def test_another_tritons_entry_is_carried_over_and_still_retuned(project):
    campaign = project.campaign(k=axpy())
    project.invoke("sweep", campaign)
    (file,) = project.entry_files()
    rewrite(file, triton="3.0.0")
    file.parents[2].rename(file.parents[3] / "triton-3-0-0")
    old = project.snapshot()
    assert "Triton 3.0.0" in project.python("import nbxtune; nbxtune.lookup('c/k', n=100)", raises=True).err
    assert outcomes(project.invoke("certify")) == ["carried over"]
    assert old.items() < project.snapshot().items()
    assert set(project.invoke("sweep", campaign).verdicts()) == {64, 128}


def test_a_rehearsals_times_are_compared_with_neither_the_stored_time_nor_the_default(project):
    campaign = project.campaign(k=axpy(grid={"BLOCK": 16}, default={"BLOCK": 128}))
    assert project.invoke("sweep", campaign, "--device", "cpu").verdicts()[16] == "won"
    (file,) = project.entry_files()
    rewrite(file, time_us=0.001)
    stored = project.snapshot()
    assert outcomes(project.invoke("certify", "--device", "cpu")) == ["held"]
    project.invoke("sweep", campaign, "--device", "cpu", "--fresh")
    assert project.snapshot() == stored

    rewrite(file, triton="3.0.0")
    file.parents[2].rename(file.parents[3] / "triton-3-0-0")
    assert outcomes(project.invoke("certify", "--device", "cpu")) == ["carried over"]


@pytest.mark.gpu
def test_a_kernel_made_a_quarter_slower_is_a_regression(project):
    project.edit("hazards.py", "300_000", "4_000")
    project.run("sweep", project.campaign(k=hazards("slow")))
    assert outcomes(project.run("certify")) == ["held"]
    project.edit("hazards.py", "4_000", "5_050")
    assert "slower than its stored time" in project.run("certify", expect=1).lines("REGRESSION")[0]
