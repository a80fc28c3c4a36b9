"""Writes a run as one HTML page that needs no other file."""

from __future__ import annotations

import base64
import hashlib
from pathlib import Path

import jinja2
from markupsafe import Markup

from nbxtune.model.keys import describe
from nbxtune.model.text import count, one_line
from nbxtune.model.units import format_duration, format_time_us
from nbxtune.model.verdicts import Tag
from nbxtune.report import charts, findings
from nbxtune.report.explanation import explain
from nbxtune.report.findings import Findings
from nbxtune.report.run_record import RunRecord
from nbxtune.report.winners import format_deviation

_TEMPLATES = Path(__file__).with_name("templates")
_STEPS = {
    "startup": "starting up",
    "trace": "tracing",
    "oracle": "inputs and reference",
    "screen": "checking",
    "race": "timing",
    "proof": "proving",
    "probe": "probing",
    "bits": "comparing bits",
    "rest": "waiting for compiles, and the rest",
}


def render(run: RunRecord) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: one_line(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": count,
        "describe": lambda values: describe(values or {}),
        "deviation": format_deviation,
        "duration": format_duration,
        "number": "{:,}".format,
        "ratio": findings.format_ratio,
        "time": lambda time_us: format_time_us(time_us) if time_us else "",
    }
    environment.globals |= {
        "charts": charts,
        "explain": explain,
        "findings": findings,
        "steps": _STEPS,
        "winners_of": _winners_of,
    }
    script, style = ((_TEMPLATES / name).read_text("utf-8") for name in ("page.js", "page.css"))
    whole = Findings("", run.keys)
    return environment.get_template("page.html").render(
        run=run,
        whole=whole,
        kernels=sorted(findings.by_kernel(run), key=lambda kernel: -len(kernel.keys)),
        campaigns=list(dict.fromkeys(record.result.key.kernel.partition("/")[0] for record in run.keys)),
        seconds=_whole_time(run, whole),
        notices=[f"{tag.label} {text}" if tag else text for tag, text in run.notices if tag != Tag.FAULT],
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=Markup(style),
    )


def _winners_of(kernel: Findings) -> list[str]:
    """Returns a line of the parameters' names, and then a line of aligned values for each key."""
    configs = [record.result.config or {} for record in kernel.keys]
    names = list(dict.fromkeys(name for config in configs for name in config))
    rows = [names, *([str(config.get(name, "-")) if config else "" for name in names] for config in configs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [" ".join(map(str.rjust, row, widths)) for row in rows]


def _whole_time(run: RunRecord, whole: Findings) -> dict[str, float]:
    """Returns the seconds spent in each step. With several workers they add up to more than the run took."""
    seconds = {"startup": run.startup_s, **whole.seconds}
    return {**seconds, "rest": max(0.0, run.seconds - sum(seconds.values()))}
