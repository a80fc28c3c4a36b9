"""One process of the compile pool."""

from __future__ import annotations

import os
import time
import traceback
from multiprocessing.connection import Connection

from nbxtune.core.trials import Built
from nbxtune.devices import targets
from nbxtune.devices.discovery import DeviceChoice
from nbxtune.devices.interface import open_device
from nbxtune.launch import binaries
from nbxtune.launch.failures import classify
from nbxtune.workers import imports
from nbxtune.workers.board import Board, Stage
from nbxtune.workers.kernel_code import refusal_classes
from nbxtune.workers.pool import CompileJob

# The device worker is the one that everything waits for.
_NICENESS = 15


def serve(connection: Connection, board: Board, choice: DeviceChoice) -> None:
    os.nice(_NICENESS)
    while True:
        job = connection.recv()
        if choice.kind == "offline":
            with open_device(choice).hosting():
                built = _compile(job, board, with_resources=True)
        else:
            built = _compile(job, board, with_resources=False)
        board.post(Stage.IDLE)
        connection.send(built)


def _compile(job: CompileJob, board: Board, *, with_resources: bool) -> Built:
    plan = job.plan
    refusals: tuple[type[BaseException], ...] = ()
    began = time.monotonic()
    try:
        board.post(Stage.SETUP)
        for ref in filter(None, (plan.kernel, plan.call)):
            imports.load(ref, plan.campaign_file)
        refusals = refusal_classes(plan)
        began = time.monotonic()
        if not job.recipe:
            return Built()
        if job.launcher_only:
            binaries.build_launcher(job.recipe, job.target)
            return Built()
        board.post(Stage.COMPILE, plan.rules.compile_timeout_s)
        compiled = binaries.compile_recipe(job.recipe, job.target)
        return Built(None, time.monotonic() - began, targets.resources(compiled) if with_resources else {})
    except binaries.KernelNotFoundError:
        return Built()
    except Exception as error:
        traceback.print_exc()
        return Built(classify(error, refusals), time.monotonic() - began)
