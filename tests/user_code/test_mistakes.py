"""Mistakes that show only once a campaign's code is imported, and names that must stay text."""

import re

import pytest

from tests.support import axpy

MISTAKES = {
    "unknown parameter": ({"grid": {"BLOK": 64}}, "BLOK", "Did you mean 'BLOCK'?"),
    "missing name": ({"call": "sound.py:axpyy"}, "axpyy", "Did you mean 'axpy'?"),
    "missing module": ({"reference": "no_such.module:f"}, "no_such", "Install it"),
    "failing import": ({"reference": "bad.py:f"}, "bad.py", "ZeroDivisionError: division by zero (bad.py:1)"),
    "not a kernel": ({"kernel": "sound.py:cancel"}, "cancel", "not a @triton.jit function"),
    "never launched": ({"kernel": "sound.py:gather_kernel"}, "call:", "it launches axpy_kernel"),
    "wrong inputs": ({"reference": "sound.py:column_sums"}, "column_sums", "to its parameters: x"),
    "wrong shape": ({"reference": "odd.py:short"}, "odd.py", "result: [100], and the reference result: [99]"),
    "no effect": ({"reference": "odd.py:idle"}, "odd.py", "nothing to check"),
    "no grid": ({"grid": None}, "k:", "Add a `grid`"),
}


@pytest.mark.parametrize(("fields", "on_line", "suggestion"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_exits_2_with_its_line_and_a_suggestion(project, fields, on_line, suggestion):
    project.write("bad.py", "1 / 0\n")
    project.write("odd.py", "def short(x, y):\n    return x[1:]\n\n\ndef idle(x, y):\n    pass\n")
    error = project.invoke("sweep", project.campaign(k=axpy(**fields)), expect=2).err
    line = int(re.match(r"error: c\.yaml:(\d+): ", error)[1])
    assert on_line in (project.folder / "c.yaml").read_text().splitlines()[line - 1]
    assert suggestion in error and not project.entries() and not project.processes()


def test_odd_names_and_places_stay_text(project):
    home = project.folder / "mes kernels é"
    home.mkdir()
    for name in ("sound.py", "pace.py"):
        (project.folder / name).rename(home / name)
    # Named as a module of the standard library is, and leaning on its neighbour.
    project.write(f"{home}/select.py", "import sound\n\ndef run(x, y):\n    return sound.axpy(x, y)\n")
    names = ["../../x", "[red]x", "é"]
    project.campaign(home / "..campaign.yml", **{name: axpy(call="select.py:run") for name in names})
    ascii_only = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    ran = project.run("sweep", home / "..campaign.yml", env=ascii_only)
    assert "..campaign/[red]x fp16" in ran.out and "..campaign/\\xe9 fp16" in ran.out
    assert sorted(entry["kernel"] for entry in project.entries()) == sorted(f"..campaign/{n}" for n in names)
    assert "[red]x" in project.run("show-store", "[red]x").out


def test_two_campaigns_keep_their_own_neighbours(project):
    for folder, scale in (("a", 2.0), ("b", 3.0)):
        project.write(f"{folder}/sound.py", (project.folder / "sound.py").read_text())
        project.edit(f"{folder}/sound.py", "scale=2.0", f"scale={scale}")
        project.write(f"{folder}/oracle.py", f"def reference(x, y):\n    return {scale} * x + y\n")
        project.campaign(f"{folder}/{folder}.yaml", k=axpy(reference="oracle.py:reference"))
    assert len(project.invoke("sweep", "a/a.yaml", "b/b.yaml").lines("WINNER")) == 2

    project.write("b/b.yaml", "name: a\n" + (project.folder / "b/b.yaml").read_text())
    stored = project.snapshot()
    assert "another campaign of the same name" in project.invoke("sweep", "b/b.yaml", expect=2).err
    assert project.snapshot() == stored


@pytest.mark.parametrize(
    ("words", "complaint"),
    [("sweep --jbos 2", "--jbos"), ("sweep --jobs 0", "--jobs"), ("plan", "Missing"), ("swep", "swep")],
)
def test_a_mistake_in_the_flags_is_one_json_document_too(project, words, complaint):
    ran = project.run(*words.split(), "--json", expect=2)
    assert ran.json["exit_code"] == 2 and complaint in ran.json["error"] and complaint in ran.err


def test_a_default_function_that_returns_no_config_is_named(project, nbxtune):
    project.write("defaults.py", "def of(n):\n    return [n]")
    campaign = project.campaign(k=axpy(default="defaults.py:of"))
    assert "defaults.py:of returns [100]. Return a config" in nbxtune("sweep", campaign, expect=2).err
