"""Holds every difference between Triton's releases, and the list of its internals that nbxtune relies on.

To support a new release, run `pytest -m triton` with it, and put what has changed here.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
from typing import Any, Literal, TypeAlias

import triton

from nbxtune.model.errors import NbxtuneError

OLDEST, NEWEST_TESTED = "3.6", "3.9"

Feature: TypeAlias = Literal["launching", "compiling", "rehearsing", "autotuner rules"]

# Each is `module:name`. Parameters are listed where nbxtune passes or receives them by position.
# They are grouped by feature so that a Triton which nbxtune cannot tune with can still be served winners.
_INTERNALS: dict[Feature, tuple[str, ...]] = {
    "launching": (
        "triton.compiler.errors:CompilationError",
        "triton.compiler.errors:CompileTimeAssertionFailure",
        "triton.compiler.errors:UnsupportedLanguageConstruct",
        "triton.runtime.autotuner:Autotuner.prune_configs(self, kwargs)",
        "triton.runtime.autotuner:Autotuner.run",
        "triton.runtime.autotuner:Config.all_kwargs",
        "triton.runtime.autotuner:Heuristics.run",
        "triton.runtime.errors:InterpreterError",
        "triton.runtime.errors:OutOfResources",
        "triton.runtime.errors:PTXASError",
        "triton.runtime.interpreter:InterpretedFunction.run",
        "triton.runtime.jit:JITCallable.cache_key",
        "triton:JITFunction.run",
        "triton.runtime.jit:KernelInterface",
    ),
    "compiling": (
        "triton._C.libtriton:llvm.to_module",
        "triton.compiler.compiler:CompiledKernel._init_handles",
        "triton.runtime:driver.set_active",
        "triton:JITFunction._do_compile(self, key, signature, device, constexprs, options, attrs, warmup)",
        "triton:JITFunction.create_binder",
    ),
    "rehearsing": (
        "triton.runtime.interpreter:InterpreterBuilder.get_bf16_ty",
        "triton.runtime.interpreter:interpreter_builder.options.sanitize_overflow",
        "triton.runtime.interpreter:_convert_float(input, input_dtype, output_dtype, rounding_mode)",
        "triton.runtime.interpreter:_patch_lang_tensor(tensor, scope)",
    ),
    "autotuner rules": (
        "triton.runtime.autotuner:Autotuner._bench",
        "triton.runtime.autotuner:get_cache_manager",
        "triton.runtime.autotuner:Autotuner.check_disk_cache(self, tuning_key, configs, bench_fn)",
    ),
}


class UnsupportedTritonError(NbxtuneError, ImportError):
    """The installed Triton lacks an internal that nbxtune needs."""


def require(feature: Feature) -> None:
    """Raises UnsupportedTritonError unless this Triton has all that the feature needs."""
    if lacking := missing(feature):
        raise UnsupportedTritonError(
            f"Triton {triton.__version__} is not supported: install a release from {OLDEST} to "
            f"{NEWEST_TESTED}, or a newer nbxtune. For {feature} it lacks {' and '.join(lacking)}"
        )


def missing(feature: Feature) -> list[str]:
    """Lists the internals of a feature that this Triton lacks, or that take another number of parameters."""
    return [internal for internal in _INTERNALS[feature] if not _is_present(internal)]


def _is_present(internal: str) -> bool:
    name, _, parameters = internal.removesuffix(")").partition("(")
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    if not parameters:
        return True
    actual = inspect.signature(found).parameters.values()
    # A wrapper that another library has put there hides the parameters, and passes on whatever it gets.
    is_wrapper = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in actual)
    required = sum(each.default is each.empty and each.kind is not each.VAR_KEYWORD for each in actual)
    return is_wrapper or required <= len(parameters.split(",")) <= len(actual)


def builds_a_launcher_for_each_signature(backend: Any) -> bool:
    """Triton 3.6 compiles a C launcher for each kernel signature. Triton 3.9 has one for all."""
    return hasattr(inspect.getmodule(backend.driver), "make_launcher")


def tensor_memory_columns(arch: int | str) -> int:
    """Returns the limit that Triton checks as it loads a binary. It has no function to ask.

    It is 512 in Triton 3.6. Triton 3.9 adds sm_107, which has more.
    """
    return 576 if arch == 107 else 512


@functools.cache
def allow_runtime_loop_bounds() -> None:
    """Fixes `range(n)` in Triton 3.6's interpreter, whose int() of a one-element array numpy 2.4 refuses."""
    interpreter = triton.runtime.interpreter
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
