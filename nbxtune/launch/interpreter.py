"""Makes Triton's interpreter fit to rehearse in: mends its bugs, and owns up to what it computes wrongly."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NoReturn

from triton._C.libtriton import ir
from triton.runtime import interpreter


class Unrehearsable(BaseException):
    """Not an Exception, so that neither Triton nor the host code wraps or swallows it."""


def mend_loop_bounds() -> None:
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        # Triton 3.6 calls int() on a one-element array, which numpy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


def mend() -> None:
    mend_loop_bounds()
    interpreter._convert_float = functools.partial(_convert_float, interpreter._convert_float)
    interpreter.InterpreterBuilder.get_bf16_ty = _refuse_bf16
    interpreter.InterpreterBuilder.create_dot_scaled = _refuse_dot_scaled


def _convert_float(stock: Any, data: Any, source: Any, target: Any, rounding: Any) -> Any:
    """Triton's own drops the carry when it rounds up to fp8, and so turns 7.9 into 4."""
    import torch

    narrow = {"fp8e5": torch.float8_e5m2, "fp8e4nv": torch.float8_e4m3fn}.get(str(target))
    if narrow is None or data.dtype.kind != "f" or rounding != ir.ROUNDING_MODE.RTNE:
        return stock(data, source, target, rounding)
    # A card saturates.
    largest = torch.finfo(narrow).max
    return torch.tensor(data).clamp(-largest, largest).to(narrow).view(torch.uint8).numpy()


def require_computable(arguments: Iterable[Any]) -> None:
    if any(str(getattr(argument, "dtype", "")) == "torch.bfloat16" for argument in arguments):
        _refuse_bf16()


def _refuse_bf16(*_: object) -> NoReturn:
    raise Unrehearsable("Triton's interpreter computes bf16 wrongly")


def _refuse_dot_scaled(*_: object) -> NoReturn:
    raise Unrehearsable("Triton's interpreter computes dot_scaled wrongly")
