"""A simulation of many cards: the real driver, with workers that sleep for an H100's recorded times.

The campaign loader, scheduler, rigs, sockets, compile pool, race, store, journal and console are the real
ones. Each card is a process that sleeps through its launches, and each compile is a sleeping thread.
"""

import argparse
import gzip
import itertools
import json
import multiprocessing
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from nbxtune.core.trials import (
    Binary,
    Built,
    Checked,
    DeviceInfo,
    KernelFacts,
    Opened,
    Samples,
    Target,
    Traced,
)
from nbxtune.core.verdicts import Exclusion, Verdict
from nbxtune.devices.discovery import DeviceChoice
from nbxtune.report.console import RunConsole
from nbxtune.runner.sweep import SweepOptions, sweep
from nbxtune.workers.batches import BatchingConnection
from nbxtune.workers.board import Board
from nbxtune.workers.messages import Done
from nbxtune.workers.nursery import Worker

RECORDED = json.loads(gzip.decompress((Path(__file__).parents[1] / "fixtures" / "h100.json.gz").read_bytes()))
PLACES = {tuple(config.values()): place for place, config in enumerate(RECORDED["configs"])}
INFO = DeviceInfo("simulated H100", RECORDED["triton"], Target("cuda", 90, 32, 232_448))
# As on the machine that made the recording.
CORES_PER_CARD = 16
CARDS_PER_MACHINE = 8


def campaign(keys):
    """The recorded keys over and over, told apart by a name that changes nothing."""
    kernels = {}
    for copy, recorded in zip(range(keys), itertools.cycle(range(len(RECORDED["keys"])))):
        key = RECORDED["keys"][recorded]
        code = {"kernel": "absent:kernel", "call": "absent:call", "reference": "absent:reference"}
        fields = {**code, "inputs": {"x": [1]}, "dtype": "fp16", "configs": RECORDED["configs"], "shapes": []}
        kernels.setdefault(key["kernel"], fields)["shapes"].append(
            {**key["shape"], "recorded": recorded, "copy": copy}
        )
    return {"name": "simulated", "kernels": kernels}


class Card:
    """Answers as a device worker does. Each method yields an answer with the seconds that it takes."""

    def __init__(self, check_s):
        self.check_s = check_s
        self.rng = random.Random(0)
        self.sent = set()
        self.typical_s = [
            [us and statistics.median(us) / 1e6 for us in key["us"]] for key in RECORDED["keys"]
        ]

    def serve(self, line, board):
        connection = BatchingConnection(os.dup(line.fileno()), board)
        connection.send(INFO)
        while True:
            request, arguments = connection.recv()
            due = time.monotonic()
            for answer, seconds in getattr(self, request)(*arguments):
                due += seconds
                # Shorter sleeps would cost more of this machine's time than they stand for.
                if due - time.monotonic() > 0.002:
                    time.sleep(max(0.0, due - time.monotonic()))
                connection.send(answer)
            time.sleep(max(0.0, due - time.monotonic()))
            connection.send(Done())

    def describe(self, plan):
        yield KernelFacts({}, runs_alone=False), 0

    def trace(self, subject, trials):
        for trial in trials:
            name = f"{subject.plan.name.partition('/')[2]} {place_of(trial)}"
            yield Traced((Binary(name, None if name in self.sent else name.encode()),)), 0
            self.sent.add(name)

    def preload(self, *_):
        yield None, 0

    warm_up = preload

    def open(self, subject):
        yield Opened(), 0

    def screen(self, subject, trials, pace):
        for trial in trials:
            seconds = self.typical_s[subject.problem.shape["recorded"]][place_of(trial)]
            yield Checked(wall_us=seconds * 1e6), seconds + self.check_s

    def sample(self, subject, trials, order):
        recorded = RECORDED["keys"][subject.problem.shape["recorded"]]["us"]
        times_us = [self.rng.choice(recorded[place_of(trials[index])]) for index in order]
        yield Samples(times_us), sum(times_us) / 1e6

    def prove(self, subject, trials, launches):
        seconds = self.typical_s[subject.problem.shape["recorded"]][place_of(trials[0])]
        yield Checked(launches=launches), launches * seconds


def place_of(config):
    return PLACES[tuple(config.values())]


class Compiler:
    def send(self, job):
        self.job = job

    def receive(self):
        if not self.job.recipe:
            return Built()
        kernel, place = self.job.recipe.decode().split()
        recorded = {name: values[int(place)] for name, values in RECORDED["compile"][kernel].items()}
        time.sleep(recorded["seconds"])
        fits = recorded["shared_bytes"] <= self.job.target.shared_bytes
        return Built(
            None if fits else Exclusion(Verdict.REFUSED, "out of shared memory"), recorded["seconds"]
        )

    def end(self):
        pass


class Census:
    def __init__(self, cards):
        self.receive, self.end = lambda _: cards, lambda: None


class Machine:
    def __init__(self, name, cards, halt, check_s):
        self.name, self.halt, self.choice = name, halt, DeviceChoice("card")
        self.cards = []
        for _ in range(cards):
            ours, theirs = multiprocessing.Pipe()
            board = Board(Board.new_handle())
            forking = multiprocessing.get_context("fork")
            forking.Process(target=Card(check_s).serve, args=(theirs, board), daemon=True).start()
            self.cards.append(Worker(self, 0, ours, board))

    def await_start(self):
        return CORES_PER_CARD * len(self.cards)

    def spawn(self, role, choice):
        if role == "device":
            return self.cards[choice.index]
        return Compiler() if role == "compile" else Census(len(self.cards))


class Site:
    is_rehearsal, remark = False, ""

    def __init__(self, cards, check_s):
        self.halt = threading.Event()
        self.all = [
            Machine(f"machine{first}", min(CARDS_PER_MACHINE, cards - first), self.halt, check_s)
            for first in range(0, cards, CARDS_PER_MACHINE)
        ]

    def prepare(self, *_):
        pass

    def machines(self, *_):
        return self.all


def simulate(cards, keys, folder, check_ms=0.0):
    (folder / "simulated.json").write_text(json.dumps(campaign(keys)))
    site = Site(cards, check_ms / 1e3)
    began, cpu_before = time.monotonic(), time.process_time()
    with open(os.devnull, "w") as console:
        options = SweepOptions(store=folder / "store", out=folder / "runs", seed=0)
        result = sweep([folder / "simulated.json"], options, site, RunConsole(console))
    wall_s, cpu_s = time.monotonic() - began, time.process_time() - cpu_before
    assert result.exit_code == 0 and len(list((folder / "store").rglob("*.json"))) == keys
    return {"wall_s": wall_s, "cpu_s": cpu_s, "mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000}


def measure(cards, keys, check_ms):
    """In a process of its own, so that the peak memory is this run's."""
    command = [sys.executable, __file__, "--one", str(cards), str(keys), "--check-ms", str(check_ms)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=2000)
    parser.add_argument("--cards", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument(
        "--check-ms",
        type=float,
        default=0.0,
        help="assumed time to trace and check a candidate, which is not recorded",
    )
    parser.add_argument("--one", type=int, nargs=2, metavar=("CARDS", "KEYS"), help="one run, as JSON")
    asked = parser.parse_args()
    if asked.one:
        with tempfile.TemporaryDirectory() as scratch:
            return print(json.dumps(simulate(*asked.one, Path(scratch), asked.check_ms)))
    print("cards   keys   wall  efficiency  driver CPU  a key  driver memory")
    card_seconds = None
    runs = [(cards, asked.keys) for cards in asked.cards]
    if not asked.check_ms:
        runs += [(8, asked.keys // 2), (8, asked.keys * 2)]
    for cards, keys in runs:
        run = measure(cards, keys, asked.check_ms)
        card_seconds = card_seconds or cards * run["wall_s"]
        efficiency = f"{card_seconds / cards / run['wall_s']:.0%}" if keys == asked.keys else ""
        print(
            f"{cards:5} {keys:6} {run['wall_s']:5.1f}s {efficiency:>11} {run['cpu_s']:10.1f}s "
            f"{run['cpu_s'] / keys * 1e3:4.1f}ms {run['mb']:11.0f} MB",
            flush=True,
        )
    return None


if __name__ == "__main__":
    main()
