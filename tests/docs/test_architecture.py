import re

from tests.support import REPOSITORY

PAGE = (REPOSITORY / "docs" / "architecture.md").read_text()


def test_every_file_and_name_on_the_architecture_page_exists():
    named = re.findall(r"`(\w+/[\w/]+\.py)(?::(\w+))?`", PAGE)
    assert len(named) > 20
    for file, name in named:
        source = (REPOSITORY / ("" if file.startswith("tests/") else "nbxtune") / file).read_text()
        assert not name or re.search(rf"^(def |class )?{name}\b", source, re.MULTILINE), f"{file}:{name}"


def test_every_package_is_on_the_architecture_page():
    packages = {file.parent.name for file in REPOSITORY.glob("nbxtune/*/__init__.py")}
    assert set(re.findall(r"^\| `(\w+)` \|", PAGE, re.MULTILINE)) == packages - {"kernels"}
