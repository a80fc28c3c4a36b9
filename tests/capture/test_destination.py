"""A capture that fails, or is stopped at any moment, leaves the earlier campaign whole."""

import itertools
import os
import signal
import sys

import pytest

from nbxtune.capture.destination import Destination
from nbxtune.capture.recording import RecordedGrid, RecordedLaunch, RecordedStorage
from nbxtune.model.signature import Caller
from tests.built import files_in

PROGRAM = """
import errno, library, os, signal, sys, time, torch

def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

library.scale(torch.ones(int(sys.argv[1]), device=library.DEVICE))
if sys.argv[2] == "full":
    os.fsync = full
if sys.argv[2] == "stopped":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    print(flush=True)
    time.sleep(60)
assert library.scale(torch.ones(8, device=library.DEVICE), negate=True).sum() == -16
sys.exit(7 if sys.argv[2] == "failed" else 0)
"""


def save(out, size, *, is_complete=True, destination=None):
    """Saves a capture of one recording, whose campaign holds just that recording's name."""
    (staging := out.parent / "staging").mkdir(exist_ok=True)
    (staging / f"{size}.bin").write_bytes(bytes(size))
    storages = {"x": RecordedStorage("int8", size, file=f"{size}.bin")}
    name = RecordedLaunch(Caller("f", "0"), {}, 0, storages, RecordedGrid((), {})).write(staging)
    destination = destination or Destination(out, force=False)
    file = destination.choose_file(is_complete=is_complete)
    destination.save(file, name, staging, [name])
    return file


def size_in(campaign):
    folder = campaign.with_name("app.launches")
    return len((folder / RecordedLaunch.read(folder, campaign.read_text()).storages["x"].file).read_bytes())


@pytest.mark.parametrize("has_earlier", [False, True])
def test_a_kill_before_any_file_operation_leaves_a_whole_campaign_that_can_be_replaced(tmp_path, has_earlier):
    found = set()
    for step in itertools.count():
        (out := tmp_path / str(step) / "app.yaml").parent.mkdir()
        if has_earlier:
            save(out, 1)
        if not (child := os.fork()):
            left = itertools.count(step, -1)
            events = ("open", "os.rename", "os.remove", "os.mkdir")
            sys.addaudithook(
                lambda event, _, e=events, left=left: event in e and not next(left) and os._exit(9)
            )
            try:
                save(out, 2)
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        found.add(size_in(out) if out.exists() else None)
        assert code in (0, 9) and size_in(save(out, 3)) == size_in(out) == 3
        if code == 0:
            break
    assert found == {1 if has_earlier else None, 2}


def test_recordings_stay_while_any_campaign_names_them(tmp_path):
    out = save(tmp_path / "app.yaml", 1)
    partial = save(out, 2, is_complete=False)
    assert (partial.name, size_in(partial), size_in(out)) == ("app.partial.yaml", 2, 1)
    partial.rename(out)
    assert (size_in(save(out, 3, is_complete=False)), size_in(out)) == (3, 2)
    partial.unlink()
    assert save(out, 4) == out
    assert sorted(file.suffix for file in (tmp_path / "app.launches").iterdir()) == ["", ".bin", ".json"]


def test_a_campaign_that_is_edited_while_the_program_runs_is_kept(tmp_path):
    out = save(tmp_path / "app.yaml", 1)
    destination = Destination(out, force=False)
    for file in (out, tmp_path / "app.new.yaml"):
        file.write_text("mine")
    assert save(out, 2, destination=destination).name == "app.new-2.yaml" and out.read_text() == "mine"


@pytest.mark.triton
def test_an_incomplete_capture_goes_beside_the_earlier_one(project):
    project.write("app.py", PROGRAM)
    command = ("capture", "--force", "--out", "out/app.yaml", sys.executable, "app.py")
    project.run(*command, 32, "well")
    earlier = {
        name: content for name, content in files_in(project.folder / "out").items() if "receipt" not in name
    }

    assert "the program failed" in project.run(*command, 33, "failed", expect=7).err
    full = project.run(*command, 34, "full", expect=3).err
    assert "No space left" in full and "1 kernel, 1 key, 1 call; recording failed" in full
    stopped = project.start(*command, 35, "stopped", cold=True)
    stopped.stdout.readline()
    stopped.send_signal(signal.SIGTERM)
    assert "next: nbxtune sweep out/app.partial.yaml" in stopped.communicate()[1]
    assert earlier.items() < files_in(project.folder / "out").items()
