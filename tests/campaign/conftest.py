import pytest

from nbxtune.campaign.load import load_campaigns

FIELDS = {
    "call": "code.py:run",
    "reference": "code.py:oracle",
    "inputs": "{x: [M, N]}",
    "shapes": "{M: 1000, N: 64}",
    "grid": "{BLOCK: [16, 32]}",
}


@pytest.fixture
def write(tmp_path):
    """Writes a campaign whose one kernel is c/k. The fields given come first, from line 3; None omits one."""
    (tmp_path / "code.py").touch()

    def write(top="", file="c.yaml", **fields):
        fields |= {name: text for name, text in FIELDS.items() if name not in fields}
        lines = [f"    {name}: {text}" for name, text in fields.items() if text is not None]
        path = tmp_path / file
        path.write_text("\n".join(["kernels:", "  k:", *lines, top]), encoding="utf-8")
        return path

    return write


@pytest.fixture
def load(write):
    """The plan and the keys of such a campaign."""

    def load(rehearsal=False, **fields):
        return load_campaigns([write(**fields)], rehearsal=rehearsal)[0].kernels[0]

    return load
