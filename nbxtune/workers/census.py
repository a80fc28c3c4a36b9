"""A worker that counts the cards and leaves: a process that has asked the driver can no longer be forked."""

from __future__ import annotations

from multiprocessing.connection import Connection

from nbxtune.devices import discovery
from nbxtune.workers.board import Board


def serve(connection: Connection, board: Board, _: object) -> None:
    connection.send(discovery.count_cards())
