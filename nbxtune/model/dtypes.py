"""Gives each dtype one name, so that the store's writers and readers spell a key alike."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    name: str
    torch_name: str
    bytes: int
    aliases: tuple[str, ...] = ()

    @property
    def is_float(self) -> bool:
        return "float" in self.torch_name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("fp16", "float16", 2, ("half", "f16")),
        DType("bf16", "bfloat16", 2),
        DType("fp32", "float32", 4, ("float", "f32", "single")),
        DType("fp64", "float64", 8, ("double", "f64")),
        DType("fp8e4m3", "float8_e4m3fn", 1, ("fp8", "e4m3", "fp8_e4m3", "fp8e4nv", "float8_e4m3")),
        DType("fp8e5m2", "float8_e5m2", 1, ("e5m2", "fp8_e5m2", "fp8e5")),
        DType("int8", "int8", 1, ("i8",)),
        DType("int16", "int16", 2, ("i16", "short")),
        DType("int32", "int32", 4, ("i32", "int")),
        DType("int64", "int64", 8, ("i64", "long")),
        DType("uint8", "uint8", 1, ("u8",)),
        DType("bool", "bool", 1),
    )
}

_BY_SPELLING = {
    spelling: dtype.name
    for dtype in DTYPES.values()
    for spelling in (dtype.name, dtype.torch_name, *dtype.aliases)
}


def dtype_name(spelling: object) -> str | None:
    """Returns the name in `DTYPES` of a torch dtype or of any usual spelling, or None if it is unknown."""
    return _BY_SPELLING.get(str(spelling).strip().lower().rpartition(".")[2])
