"""Sends a launch's exact specialisation to a compile worker, and compiles it there into Triton's cache."""

from __future__ import annotations

import contextlib
import errno
import functools
import gc
import importlib
import io
import os
import pickle
import shutil
import struct
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITCallable

from nbxtune.model.events import Resources
from nbxtune.model.keys import digest
from nbxtune.model.trials import Target
from nbxtune.triton_adapter import versions
from nbxtune.triton_adapter.fitting import lower_if_it_fits, require_fit
from nbxtune.triton_adapter.shared_back_end import SharedBackEnd


class KernelNotFoundError(Exception):
    """The kernel is defined only while its host code runs, so only the device worker can compile it."""


@dataclass
class Specialisation:
    """One binary that a launch needs, as the arguments that Triton passes to `JITFunction._do_compile`.

    They are kept as they are, since a source that is rebuilt by hand gets another key in Triton's cache.
    """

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
        """Identifies the C launcher, which binaries with the same signature share.

        It is empty where the launcher cannot be built ahead: with a tensor descriptor, it depends on the
        compiled binary.
        """
        kinds = str(list(self.signature.values()))
        return "" if "tensordesc" in kinds else digest(kinds)

    @property
    def family(self) -> str:
        """An id that is equal for binaries that differ only in `num_stages`, and so may be the same."""
        options = {**vars(self.options), "num_stages": None}
        return digest([self.kernel.cache_key, repr([self.signature, self.constexprs, self.attrs, options])])

    def recipe(self) -> bytes | None:
        """Pickles this for `compile_recipe`. Returns None if an argument cannot be pickled."""
        stream = io.BytesIO()
        parts = (self.kernel, self.kernel.ASTSource, self.signature, self.constexprs, self.attrs)
        try:
            _KernelPickler(stream).dump((parts, vars(self.options)))
        except (pickle.PicklingError, TypeError, AttributeError):
            return None
        return stream.getvalue()

    def resources(self) -> Resources | None:
        """Returns the binary's registers and shared memory, or None if it is not loaded yet."""
        compiled = self.kernel.device_caches[self.device][0].get(self.key)
        if getattr(compiled, "n_regs", None) is None:
            return None
        # Triton counts spills in words of 4 bytes.
        return Resources(
            compiled.n_regs, 4 * compiled.n_spills, compiled.metadata.shared, compiled.metadata.num_warps
        )

    def load(self) -> None:
        """Loads the binary from Triton's disk cache onto the card, ahead of its first launch."""
        if self.key not in self.kernel.device_caches[self.device][0]:
            self.compile()._init_handles()

    def compile(self) -> Any:
        """Compiles it in this process, unless Triton's disk cache has it."""
        arguments = (self.key, self.signature, self.device, self.constexprs, self.options, self.attrs)
        return self.kernel._do_compile(*arguments, True)


def compile_recipe(recipe: bytes, target: Target) -> Any:
    """Compiles a `Specialisation.recipe`. Raises OutOfResources if the target could not load the binary."""
    source, options = unpack(recipe)
    shared = SharedBackEnd(source, gpu_target(target), options, functools.partial(lower_if_it_fits, target))
    compiled = shared.compile()
    # Again, since a binary that comes from the cache has skipped the early check.
    used = compiled.metadata
    require_fit(target, used.shared, getattr(used, "tmem_size", None), used.num_warps)
    if _is_truncated(compiled.kernel):
        shutil.rmtree(os.path.dirname(next(iter(compiled.metadata_group.values()))), ignore_errors=True)
        raise OSError(errno.ENOSPC, "a compiled binary was cut off, most likely by a full disk")
    shared.offer(compiled)
    return compiled


def prepare_compiler(target: Target) -> None:
    """Has Triton find its assembler and ask for its version, which it does once in each process."""
    triton.compiler.make_backend(gpu_target(target)).hash()


def build_launcher(recipe: bytes, target: Target) -> None:
    """Builds the C launcher that Triton may need at the first launch, so that this overlaps the compiles."""
    for backend in triton.backends.backends.values():
        is_for_target = backend.compiler.supports_target(gpu_target(target))
        if is_for_target and versions.builds_a_launcher_for_each_signature(backend):
            backend.driver().launcher_cls(unpack(recipe)[0], _NoMetadata())


def gpu_target(target: Target) -> Any:
    return GPUTarget(target.backend, target.arch, target.warp_size)


class _NoMetadata:
    """Stands in for the metadata of a binary that is not compiled yet."""

    def __getattr__(self, name: str) -> None:
        return None


def _is_truncated(elf: bytes) -> bool:
    """Tells whether an ELF file ends before its tables do, as ptxas leaves it on a full disk."""
    if len(elf) < 64:
        return True
    if not elf.startswith(b"\x7fELF"):
        return False
    programs_at, sections_at, program_size, programs, section_size, sections = struct.unpack_from(
        "<QQ6xHHHH", elf, 32
    )
    return bool(len(elf) < max(programs_at + program_size * programs, sections_at + section_size * sections))


def unpack(recipe: bytes) -> tuple[Any, dict[str, Any]]:
    """Returns a recipe's source and options. The first call for a kernel may search the whole heap."""
    (kernel, source_class, *specialisation), options = _KernelUnpickler(io.BytesIO(recipe)).load()
    return source_class(kernel, *specialisation), options


class _KernelPickler(pickle.Pickler):
    """Pickles a `@triton.jit` function as its name and cache key, for `_find_kernel` to look up."""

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
    # A kernel that a wrapper or a factory holds has no name in its module, so search all live objects too.
    for thing in (*at_top_level, *gc.get_objects()):
        is_jit = issubclass(type(thing), JITCallable)
        if is_jit and thing.fn.__qualname__ == name and thing.cache_key == cache_key:
            return thing
    raise KernelNotFoundError(name)
