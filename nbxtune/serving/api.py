"""`serve` and `install`. They import Triton only when called, so that `import nbxtune` stays light."""

from __future__ import annotations

import contextlib
from typing import Literal, TypeAlias, get_args

from nbxtune.core import tuning

OnMiss: TypeAlias = Literal["default", "error", "tune"]
ON_MISS = get_args(OnMiss)


def serve(on_miss: OnMiss = "default") -> contextlib.AbstractContextManager[object]:
    """From now on, Triton kernels launch with the stored winners whose proofs cover them.

    Any other launch is a miss. It then goes ahead without tuning, raises `KeyNotCertified`, or is tuned by
    Triton under the rules. Used in a `with` statement, it ends with the block.
    """
    if on_miss not in ON_MISS:
        raise ValueError(f"on_miss must be one of {', '.join(map(repr, ON_MISS))}, not {on_miss!r}")
    serving = contextlib.ExitStack()
    if not tuning.in_worker and not tuning.is_capturing:
        from nbxtune.serving.server import Server

        serving.callback(Server(on_miss).close)
    return serving


def install() -> bool:
    """Puts `@triton.autotune` under the refusal, slowness, swap and footprint rules. Returns if it took."""
    try:
        from nbxtune.serving.server import install_rules
    except ImportError:
        return False
    return install_rules(for_good=True)
