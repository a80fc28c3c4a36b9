"""Runs the real command in a scratch folder that holds the planted kernels."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

REPOSITORY = Path(__file__).parent.parent
PLANTED = REPOSITORY / "tests" / "planted"
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
COMMAND = [sys.executable, "-m", "nbxtune"]


@dataclass
class Ran:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)

    def lines(self, tag):
        return [line for line in self.text.splitlines() if line.startswith(f"[AUTOTUNE_{tag}]")]

    @property
    def run_directory(self):
        return self.folder / self.text.partition("Journal and log: ")[2].splitlines()[0]

    @property
    def finished(self):
        """The journal's record of each key."""
        events = map(json.loads, (self.run_directory / "journal.jsonl").read_text().splitlines())
        return [event for event in events if event["event"] == "KeyFinished"]

    def candidates(self, kernel="", by=None):
        """The candidates of one kernel's keys, by one parameter's value or else by their first."""
        return {
            candidate["config"][by] if by else next(iter(candidate["config"].values())): candidate
            for event in self.finished
            if not kernel or event["result"]["kernel"].endswith(f"/{kernel}")
            for candidate in event["candidates"]
        }

    def verdicts(self, kernel="", by=None):
        return {value: candidate["verdict"] for value, candidate in self.candidates(kernel, by).items()}


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.store = folder / "store"
        shutil.copytree(PLANTED, folder, dirs_exist_ok=True)
        self.environment = {
            **{name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"},
            "PYTHONPATH": os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")])),
            "NBXTUNE_STORE": str(self.store),
            "NBXTUNE_TEST_FOLDER": str(folder),
        }

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def edit(self, name, old, new):
        path = self.folder / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def campaign(self, name="c.yaml", rules=None, **kernels):
        document = {"kernels": kernels, **({"rules": rules} if rules else {})}
        self.write(name, yaml.safe_dump(document, sort_keys=False))
        return name

    def start(self, *arguments, command=COMMAND, env=None, cwd=None, **options):
        return subprocess.Popen(
            [*command, *map(str, arguments)],
            cwd=cwd or self.folder,
            env={**self.environment, **(env or {})},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
        )

    def run(self, *arguments, expect=0, raises=False, **options):
        process = self.start(*arguments, **options)
        try:
            out, err = process.communicate(timeout=300)
        finally:
            process.kill()
        ran = Ran(process.returncode, out, err, options.get("cwd") or self.folder)
        assert ("Traceback" in ran.text) == raises, ran.text
        assert expect is None or raises or ran.code == expect, ran.text
        return ran

    def python(self, source, **options):
        return self.run("-c", textwrap.dedent(source), command=[sys.executable], **options)

    def entry_files(self):
        return sorted(self.store.rglob("*.json"))

    def entries(self):
        return [json.loads(file.read_text()) for file in self.entry_files()]

    def snapshot(self):
        return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in self.entry_files()}

    def processes(self):
        """Those that this project's commands started and that are still there."""
        found = []
        for process in psutil.process_iter():
            try:
                if process.environ().get("NBXTUNE_TEST_FOLDER") == str(self.folder):
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def at_startup(self, source):
        """Code that every process of a command runs first, to stand in for what this machine lacks."""
        folder = self.write("startup/sitecustomize.py", source).parent
        return {"PYTHONPATH": f"{folder}{os.pathsep}{self.environment['PYTHONPATH']}"}


def hazards(*names, n=256, **fields):
    return {
        "call": "hazards.py:copy",
        "reference": "hazards.py:copied",
        "inputs": {"x": ["n"]},
        "shapes": {"n": n},
        "grid": {"HAZARD": list(names)},
        **fields,
    }


def axpy(**fields):
    return {
        "kernel": "sound.py:axpy_kernel",
        "call": "sound.py:axpy",
        "reference": "sound.py:axpy_reference",
        "inputs": {"x": ["n"], "y": ["n"]},
        "dtype": "fp16",
        "shapes": {"n": 100},
        "grid": {"BLOCK": [64, 128]},
        **fields,
    }
