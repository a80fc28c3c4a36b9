"""Tells a config that the backend refuses from a fault: by class and stage, never by a message's text."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Iterator

import triton
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure, UnsupportedLanguageConstruct
from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

from nbxtune.core.verdicts import Cause, ExcludedError, Exclusion, Verdict
from nbxtune.launch.interpreter import Unrehearsable

_TRITON = os.path.dirname(triton.__file__) + os.sep
_NBXTUNE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# No choice of tile raises these: the kernel's text is wrong.
_TYPOS = (NameError, AttributeError, TypeError, ImportError, KeyError, UnsupportedLanguageConstruct)
_FULL_DISK_BYTES = 4_000_000
_LONGEST_MESSAGE = 300


def classify(error: BaseException, refusals: tuple[type[BaseException], ...] = ()) -> Exclusion:
    chain = list(_chain(error))
    if isinstance(error, Unrehearsable):
        return Exclusion(Verdict.UNTRIED, Cause.UNREHEARSABLE, str(error))
    for link in chain:
        if isinstance(link, ExcludedError):
            return link.exclusion
        if isinstance(link, refusals):
            return _refused(type(link).__name__, _message(link))
        if isinstance(link, OutOfResources):
            return _refused(f"out of {link.name}", f"needs {link.required}, the limit is {link.limit}")
        if isinstance(link, MemoryError) or type(link).__name__ == "OutOfMemoryError":
            return Exclusion(Verdict.FAULT, Cause.OUT_OF_MEMORY, _message(link))
    refusal = None
    if not any(isinstance(link, (*_TYPOS, OSError)) for link in chain):
        interpreted = any(isinstance(link, InterpreterError) for link in chain)
        refusal = _interpreted(chain[-1]) if interpreted else _compiled(chain)
    return refusal or _fault(chain)


def _compiled(chain: list[BaseException]) -> Exclusion | None:
    if assertion := next((link for link in chain if isinstance(link, CompileTimeAssertionFailure)), None):
        return _refused("static assertion failed", _message(assertion))
    if any(isinstance(link, CompilationError) for link in chain):
        return _rejected(chain[-1])
    stages = {frame.name for link in chain for frame in _frames(link) if frame.filename.startswith(_TRITON)}
    if "parse_options" in stages:
        return _rejected(chain[-1])
    if "compile" not in stages:
        return None
    if full := _full_disk():
        return Exclusion(Verdict.FAULT, Cause.DISK_FULL, f"nothing can be compiled in {full}")
    if any(isinstance(link, PTXASError) for link in chain):
        return _refused("the assembler failed", _message(chain[0]))
    return _refused("a compiler pass failed", _message(chain[0])) if type(chain[0]) is RuntimeError else None


def _interpreted(root: BaseException) -> Exclusion | None:
    raised_in = _frames(root)[-1]
    if not raised_in.filename.startswith(_TRITON):
        return None
    if "static_assert" in raised_in.name:
        return _refused("static assertion failed", _message(root))
    in_runtime = raised_in.filename.startswith(_TRITON + "runtime")
    if in_runtime and isinstance(root, NotImplementedError):
        return Exclusion(Verdict.UNTRIED, Cause.UNREHEARSABLE, _message(root))
    return None if in_runtime else _rejected(root)


def _rejected(error: BaseException) -> Exclusion:
    message = _message(error)
    # Without its numbers, the text is the same for every tile that fails the same check.
    return _refused(f"the compiler rejects it ({re.sub(r'[0-9]{2,}', '#', message)[:100]})", "")


def _refused(reason: str, detail: str) -> Exclusion:
    return Exclusion(Verdict.REFUSED, reason, detail)


def _fault(chain: list[BaseException]) -> Exclusion:
    wrapped = isinstance(chain[0], CompilationError | InterpreterError)
    error = chain[-1] if wrapped else chain[0]
    return Exclusion(Verdict.FAULT, type(error).__name__, f"{_message(error)}{_place(chain, error)}")


def _place(chain: list[BaseException], error: BaseException) -> str:
    """The innermost line of the user's own code."""
    for link in reversed(chain):
        if isinstance(link, CompilationError) and link.src and hasattr(link.node, "lineno"):
            return f" (in the kernel, at `{link.src.splitlines()[link.node.lineno - 1].strip()}`)"
    for frame in reversed(_frames(error)):
        bundled = frame.filename.startswith(_NBXTUNE + "kernels")
        foreign = re.search(r"/(triton|torch|numpy)/|^<", frame.filename) or frame.filename.startswith(
            _NBXTUNE
        )
        if bundled or not foreign:
            return f" ({os.path.basename(frame.filename)}:{frame.lineno})"
    return ""


def _message(error: BaseException) -> str:
    text = str(error)
    if isinstance(error, CompilationError):
        line = (
            error.src.splitlines()[error.node.lineno - 1]
            if error.src and hasattr(error.node, "lineno")
            else ""
        )
        text = error.error_message or line
    return next(iter(text.strip().splitlines()), "")[:_LONGEST_MESSAGE]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(64):
        if error is None:
            return
        yield error
        # Only Triton's wrappers hide their cause in the context. Elsewhere that may be an old error.
        error = error.__cause__ or (error.__context__ if isinstance(error, CompilationError) else None)


def _frames(error: BaseException) -> traceback.StackSummary:
    return traceback.StackSummary.extract(traceback.walk_tb(error.__traceback__), lookup_lines=False)


def _full_disk() -> str | None:
    for folder in (tempfile.gettempdir(), str(triton.knobs.cache.dir)):
        if os.path.isdir(folder) and shutil.disk_usage(folder).free < _FULL_DISK_BYTES:
            return folder
    return None
