"""The process that owns a private cluster. It prints the address, and ends all of it when its input ends.

The input ends however the main process does. Ray's agents would outlive a killed one by minutes.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import sys
import tempfile
import threading

import psutil

from nbxtune.executor.ray.connection import LOCAL, private_ray

# Only small messages pass through it, and Ray would otherwise set aside a third of the memory.
_OBJECT_STORE_BYTES = 200 * 2**20


def main() -> None:
    # Not under TMPDIR, where the paths of Ray's sockets may be too long.
    folder = tempfile.mkdtemp(prefix="nbxtune-", dir="/tmp")
    starting = threading.Thread(target=_start, args=(folder,), daemon=True)
    starting.start()
    sys.stdin.read()
    while started := psutil.Process().children(recursive=True):
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(psutil.Process().children(), timeout=1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _start(folder: str) -> None:
    try:
        with private_ray() as ray:
            context = ray.init(
                LOCAL,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                # Looking for one would ask a cloud's metadata server.
                resources={"TPU": 0},
                logging_level=logging.CRITICAL,
                log_to_driver=False,
                _temp_dir=folder,
            )
            print(f"address {context.address_info['gcs_address']}", flush=True)
            # Ray's processes die with the thread that started them.
            threading.Event().wait()
    except Exception as error:
        print(f"error {' '.join(str(error).split()) or type(error).__name__}", flush=True)
