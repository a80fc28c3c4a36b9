import os
import re
import shutil
from pathlib import Path

import pytest

from nbxtune.devices.discovery import triton_version
from tests.support import axpy

OTHER_TRITON = os.environ.get("NBXTUNE_TEST_OTHER_TRITON")
LOOK_UP = "import nbxtune; print(nbxtune.lookup('c/axpy', dtype='fp16', device='cpu', n=100, default=None))"


@pytest.mark.skipif(not OTHER_TRITON, reason="needs another Triton, in the folder $NBXTUNE_TEST_OTHER_TRITON")
def test_an_upgrade_from_one_real_triton_to_another(project):
    source = Path(OTHER_TRITON, "triton", "__init__.py").read_text()
    # Only Triton is taken from that folder, whatever else it holds.
    (alone := project.folder / "other").mkdir()
    for part in Path(OTHER_TRITON).glob("triton*"):
        (alone / part.name).symlink_to(part)
    tritons = {
        triton_version(): {},
        re.search(r"__version__ = ['\"](.+?)['\"]", source)[1]: {
            "PYTHONPATH": f"{alone}{os.pathsep}{project.environment['PYTHONPATH']}"
        },
    }
    assert len(tritons) == 2, "both are the same release"
    old, new = sorted(tritons, key=lambda version: [int(part) for part in re.findall(r"\d+", version)])
    sweep = ("sweep", project.campaign(axpy=axpy()), "--device", "cpu", "--json")

    project.run(*sweep, env=tritons[old])
    (before,) = project.entries()
    untouched = project.snapshot()
    shutil.copytree(project.store, project.folder / "before")
    assert before["triton"] == old
    assert project.python(LOOK_UP, env=tritons[new]).out.strip() == "None"

    certified = project.run("certify", "--device", "cpu", "--json", env=tritons[new])
    assert [key["outcome"] for key in certified.json["keys"]] == ["carried over"]
    assert project.python(LOOK_UP, env=tritons[new]).out.strip() == str(before["config"])
    assert f"Triton {old} -> {new}" in project.run("diff", "before", "store").out

    (retuned,) = project.run(*sweep, env=tritons[new]).json["keys"]
    assert retuned["outcome"] == "tuned" and sum(retuned["verdicts"].values()) == 2
    searches = {each["triton"]: each["search"]["mode"] for each in project.entries()}
    assert searches == {old: "exhaustive", new: "exhaustive"}

    assert untouched.items() <= project.snapshot().items()
    assert project.python(LOOK_UP, env=tritons[old]).out.strip() == str(before["config"])
