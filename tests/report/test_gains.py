"""The table with which `tune` ends."""

import io
from pathlib import Path

import pytest

from nbxtune.model.gains import KernelGain, TuneResult
from nbxtune.report import gains_view
from nbxtune.report.screen import Screen


@pytest.mark.parametrize(("after_us", "warns"), [(892, True), (500, False)])
def test_it_warns_where_serving_could_cost_more_than_the_card_gains(after_us, warns):
    kernel = KernelGain("k", "a card", launches=8, keys=8, before_us=960, after_us=after_us, status="agreed")
    gains_view.show(Screen(out := io.StringIO()), TuneResult(Path("app.yaml"), (kernel,), None), "run")
    assert ("serving can cost the host" in " ".join(out.getvalue().split())) == warns
