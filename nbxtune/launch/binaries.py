"""Carries a launch's exact specialisation to another process, and compiles it there."""

from __future__ import annotations

import contextlib
import errno
import functools
import gc
import importlib
import inspect
import io
import os
import pickle
import shutil
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITCallable

from nbxtune.core.keys import digest
from nbxtune.core.trials import Target


class KernelNotFoundError(Exception):
    """The kernel is made while its host code runs, so only the device worker can compile it."""


@dataclass
class Specialisation:
    """The arguments of `JITFunction._do_compile`. Anything rebuilt by hand would miss Triton's cache."""

    kernel: Any
    key: str
    signature: dict[str, Any]
    device: int
    constexprs: dict[Any, Any]
    options: Any
    attrs: dict[Any, Any]

    @functools.cached_property
    def id(self) -> str:
        return digest([self.kernel.cache_key, self.key])

    @functools.cached_property
    def launcher_id(self) -> str:
        """Empty where the launcher cannot be built ahead: a descriptor's depends on the compiled binary."""
        kinds = str(list(self.signature.values()))
        return "" if "tensordesc" in kinds else digest(kinds)

    def recipe(self) -> bytes | None:
        stream = io.BytesIO()
        parts = (self.kernel, self.kernel.ASTSource, self.signature, self.constexprs, self.attrs)
        try:
            _KernelPickler(stream).dump((parts, vars(self.options)))
        except (pickle.PicklingError, TypeError, AttributeError):
            return None
        return stream.getvalue()

    def load(self) -> None:
        """Puts a binary that is in the disk cache on the card."""
        if self.key not in self.kernel.device_caches[self.device][0]:
            arguments = (self.key, self.signature, self.device, self.constexprs, self.options, self.attrs)
            self.kernel._do_compile(*arguments, True)._init_handles()


def compile_recipe(recipe: bytes, target: Target) -> Any:
    source, options = _unpack(recipe)
    with _stopping_over(target.shared_bytes):
        compiled = triton.compile(source, target=gpu_target(target), options=options)
    if compiled.metadata.shared > target.shared_bytes:
        raise OutOfResources(compiled.metadata.shared, target.shared_bytes, "shared memory")
    if _is_cut_off(compiled.kernel):
        shutil.rmtree(os.path.dirname(next(iter(compiled.metadata_group.values()))), ignore_errors=True)
        raise OSError(errno.ENOSPC, "a compiled binary was cut off, most likely by a full disk")
    return compiled


def build_launcher(recipe: bytes, target: Target) -> None:
    """Triton 3.6 runs a C compiler at a signature's first launch. Done here, that overlaps the compiles."""
    for backend in triton.backends.backends.values():
        module = inspect.getmodule(backend.driver)
        if backend.compiler.supports_target(gpu_target(target)) and hasattr(module, "make_launcher"):
            backend.driver().launcher_cls(_unpack(recipe)[0], _NoMetadata())


def gpu_target(target: Target) -> Any:
    return GPUTarget(target.backend, target.arch, target.warp_size)


class _NoMetadata:
    def __getattr__(self, name: str) -> None:
        return None


@contextlib.contextmanager
def _stopping_over(shared_limit_bytes: int) -> Iterator[None]:
    """Shared memory is settled before LLVM and the assembler run, and those take most of a compile."""
    to_module = llvm.to_module

    def checked(module: Any, *rest: Any) -> Any:
        shared = module.get_int_attr("ttg.shared") or 0
        if shared > shared_limit_bytes:
            raise OutOfResources(shared, shared_limit_bytes, "shared memory")
        return to_module(module, *rest)

    llvm.to_module = checked
    try:
        yield
    finally:
        llvm.to_module = to_module


def _is_cut_off(elf: bytes) -> bool:
    """The assembler can report success on a full disk. An ELF file's header says where its tables end."""
    if len(elf) < 64:
        return True
    if not elf.startswith(b"\x7fELF"):
        return False
    programs_at, sections_at, program_size, programs, section_size, sections = struct.unpack_from(
        "<QQ6xHHHH", elf, 32
    )
    return bool(len(elf) < max(programs_at + program_size * programs, sections_at + section_size * sections))


def _unpack(recipe: bytes) -> tuple[Any, dict[str, Any]]:
    (kernel, source_class, *specialisation), options = _KernelUnpickler(io.BytesIO(recipe)).load()
    return source_class(kernel, *specialisation), options


class _KernelPickler(pickle.Pickler):
    def persistent_id(self, thing: Any) -> tuple[str, str, str] | None:
        if isinstance(thing, JITCallable):
            return thing.fn.__module__, thing.fn.__qualname__, thing.cache_key
        return None


class _KernelUnpickler(pickle.Unpickler):
    def persistent_load(self, identity: tuple[str, str, str]) -> Any:
        return _find_kernel(*identity)


@functools.cache
def _find_kernel(module_name: str, name: str, cache_key: str) -> Any:
    at_top_level = []
    with contextlib.suppress(ImportError):
        at_top_level = list(vars(importlib.import_module(module_name)).values())
    # Wrappers and factories hide kernels from their module's names, but not from the collector.
    for thing in (*at_top_level, *gc.get_objects()):
        is_jit = issubclass(type(thing), JITCallable)
        if is_jit and thing.fn.__qualname__ == name and thing.cache_key == cache_key:
            return thing
    raise KernelNotFoundError(name)
