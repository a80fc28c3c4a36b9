"""Autotuning campaigns for Triton kernels.

The names in `__all__` and the host functions in `nbxtune.kernels` are public. All else may change.
"""

from nbxtune._commands import certify, sweep
from nbxtune.core.errors import AllConfigsRefused, KeyNotCertified, NbxtuneError
from nbxtune.core.events import KeyResult, RunResult
from nbxtune.serving.api import install, serve
from nbxtune.serving.lookup import lookup
from nbxtune.store.settings import directory, miss_explainer, set_miss_explainer, set_store

__version__ = "0.1.0"

__all__ = [
    "AllConfigsRefused",
    "KeyNotCertified",
    "KeyResult",
    "NbxtuneError",
    "RunResult",
    "certify",
    "directory",
    "install",
    "lookup",
    "miss_explainer",
    "serve",
    "set_miss_explainer",
    "set_store",
    "sweep",
]
