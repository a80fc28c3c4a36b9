"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Store = Annotated[Path | None, Option(metavar="DIR", help="The store. [default: see docs/store.md]")]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="Where the run's journal goes. [default: results/runs]")
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cuda, cuda:N, or cpu for a rehearsal.")]
Only = Annotated[
    list[str] | None,
    Option(metavar="KEYS", help="Only these keys, such as 'gemm' or 'gemm fp16 M=1000'. Repeatable."),
]
KeepGoing = Annotated[bool, Option("--keep-going", "-k", help="Go on after a fault, and still exit 3.")]
Jobs = Annotated[
    int | None, Option("--jobs", "-j", min=1, metavar="N", help="Worker processes. [default: one a core]")
]
Seed = Annotated[int | None, Option(metavar="N", help="Fixes the random inputs and orders.")]
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Say more: a line for each candidate, or each entry's proof.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document, and all else to standard error.")]
