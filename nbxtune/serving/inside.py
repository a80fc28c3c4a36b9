"""Starts serving or recording in one process of a program, once that has imported Triton."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from nbxtune.core import tuning
from nbxtune.launch import intercept
from nbxtune.launch.dispatch import Decide, Dispatcher
from nbxtune.serving.server import Server
from nbxtune.store import settings


def follow_orders(text: str, usual_path: list[str]) -> None:
    orders = json.loads(text)
    folder = Path(orders["folder"])
    if not orders.get("capture"):
        # The program may change its directory, and so its nearest pyproject.toml.
        settings.fall_back_on(Path(orders["store"]))
        Server(orders["on_miss"], folder)
        return
    recorders: dict[int, Decide] = {}

    def decide(*launch: Any) -> intercept.Handler:
        # It needs torch, which may be in the middle of its import when this module is.
        from nbxtune.serving.recorder import Recorder

        # A fork must not count in its parent's file.
        if (process := os.getpid()) not in recorders:
            recorders[process] = Recorder(folder, [*usual_path, orders["home"]]).decide
        return recorders[process](*launch)

    intercept.install()
    intercept.handler = Dispatcher(decide, os.getpid).handle
    tuning.is_capturing = True
