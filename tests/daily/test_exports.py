import csv
import io
import json
import os
import re
from pathlib import Path

import pytest

from nbxtune.core.errors import UsageError
from nbxtune.core.keys import Bucket
from nbxtune.devices.discovery import triton_version
from nbxtune.nbxtensor import export as nbxtensor
from nbxtune.store.index import KernelIndex
from tests.daily.built import CARD, HOSTILE, agreed, entry, store_of
from tests.support import axpy

NEUROBRIX = os.environ.get("NBXTUNE_TEST_NEUROBRIX")


def test_no_cell_of_the_csv_is_a_formula(project, nbxtune):
    names = ["=1+1/k", "+a/k", "-a/k", "@a/k", " =a/k", "\t=a/k", "a;=b/k", f"c/{HOSTILE}"]
    store_of(project.store, *(entry(kernel=name) for name in names), entry(status="stale"))
    rows = list(csv.DictReader(io.StringIO(nbxtune("export").out)))
    assert len(rows) == len(names) + 1
    assert not any(re.search(r"(^|;)\s*[=+@-]", cell) for row in rows for cell in row.values())
    (row,) = (row for row in rows if row["kernel"] == "c/k")
    assert (row["config"], row["status"], row["time_us"]) == ("BLOCK=64 num_warps=4", "stale", "100.0")


def test_the_python_module_answers_as_the_store_does_without_nbxtune(project):
    here = {"triton": triton_version()}
    limits = ("n % 4 == 0 or cdiv(n, 3) == next_pow2(3)", "dtype in ('float16', 'bf16') and true")
    store = store_of(
        project.store,
        entry(Bucket(1, 4), **here, config={"BLOCK": 1, "MODE": HOSTILE, "num_stages": 5}),
        entry(Bucket(5, 16), **here, config={"BLOCK": 2}, where=limits),
        entry(17, **here, status="revoked"),
        agreed(20, **here),
        entry(18, triton="1.0"),
        entry(19, **here, device=HOSTILE),
    )
    project.run("export", "--out", "tuned.py")
    ran = project.python(f"""
        import json, sys
        sys.modules["nbxtune"] = None
        import triton, tuned
        found = [tuned.lookup("c/k", dtype="torch.float16", device={CARD!r}, n=n) for n in range(21)]
        assert isinstance(found[1], triton.Config) and found[1].num_stages == 5
        assert tuned.lookup("c/k", dtype="fp32", device={CARD!r}, n=1) is None
        table = tuned.TABLES[{CARD!r}, triton.__version__, "c/k"]
        assert [winner.status for winner in table] == ["certified", "certified", "agreed"]
        print(json.dumps([config and config.kwargs for config in found]))
    """)
    index = KernelIndex(store, CARD, triton_version(), "c/k")
    served = [index.find("fp16", {"n": n}) for n in range(21)]
    assert [config and config["BLOCK"] for config in ran.json] == [e and e.config["BLOCK"] for e in served]
    assert sum(map(bool, served)) == 10 and ran.json[1]["MODE"] == HOSTILE


def test_an_entry_cannot_put_code_in_the_module(project, nbxtune):
    store_of(project.store, entry(where=("__import__('os').getpid()",)))
    kept = project.write("tuned.py", "# as it was")
    assert "damaged" in nbxtune("export", "--out", kept, expect=2).err
    assert kept.read_text() == "# as it was"


def test_what_cannot_be_exported_is_refused(project, nbxtune):
    assert "Nothing to export" in nbxtune("export", expect=2).err
    store_of(project.store, entry(), agreed(kernel="app/k"))
    said = nbxtune("export", "--format", "nbxtensor", "--out", "nbx", expect=2).err
    assert "app/k: it is not certified" in said and "No entry can be stated truthfully" in said
    assert not (project.folder / "nbx").exists()


@pytest.mark.skipif(not NEUROBRIX, reason="needs neurobrix 0.5.4, in the folder $NBXTUNE_TEST_NEUROBRIX")
def test_neurobrix_accepts_the_export_of_its_own_kernel_and_is_given_no_other(project):
    env = {"PYTHONPATH": f"{project.environment['PYTHONPATH']}{os.pathsep}{NEUROBRIX}"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    project.run(
        "sweep", Path(__file__).with_name("neurobrix") / "engine.yaml", project.campaign(axpy=axpy()), env=env
    )
    ran = project.run("export", "--format", "nbxtensor", "--out", "nbx", env=env, expect=1)
    assert "c/axpy: its kernel is not one that neurobrix tunes" in ran.err
    (file,) = (project.folder / "nbx").rglob("*.json")
    ((key, stated),) = json.loads(file.read_text())["entries"].items()
    (winner,) = (each for each in project.entries() if each["kernel"] == "engine/matmul")
    assert key == "(24, 40, 48, False, False, 'fp16', 'fp16', 'fp16')"
    assert winner["config"].items() <= (stated["config"]["kwargs"] | stated["config"]).items()
    assert stated["config"]["kwargs"]["GROUP_M"] == 8
    assert 1e-4 < stated["proof"]["deviation"] < 5e-4 and stated["proof"]["built"]["gpu"] is False
    project.python(
        f"""
        import json, pathlib
        from neurobrix.kernels import autotune_certified as engine
        from neurobrix.kernels.ops.matmul import matmul_kernel as tuner
        file = pathlib.Path({str(file)!r})
        document = json.loads(file.read_text())
        assert engine.validate(document, file, tuner) == []
        # Only under a real profile is the tolerance checked too.
        as_hopper = document | {{"vendor": "nvidia", "profile": "hopper"}}
        assert engine.validate(as_hopper, pathlib.Path("nvidia/hopper") / file.name, tuner) == []
        assert engine.covered_memory_classes(document["entries"][{key!r}]) == set()
        """,
        env=env,
    )
    nbxtensor.require_ours(file)
    file.write_text(file.read_text().replace('"nbxtune ', '"'))
    with pytest.raises(UsageError, match="not nbxtune's"):
        nbxtensor.require_ours(file)
