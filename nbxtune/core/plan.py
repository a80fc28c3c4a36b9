"""A campaign once it is read: plain data that can be sent to a worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NoReturn, TypeAlias

from nbxtune.core.errors import CampaignError
from nbxtune.core.expressions import Expression
from nbxtune.core.keys import Config, Key, Shape, Value

Fill: TypeAlias = Literal["normal", "uniform", "zeros", "ones", "empty", "randint"]
Layout: TypeAlias = Literal["contiguous", "channels_last", "transposed"]
Timing: TypeAlias = Literal["cold", "warm"]
Against: TypeAlias = Literal["reference", "check", "application"]
Search: TypeAlias = Literal["exhaustive", "guided"]


@dataclass(frozen=True)
class Source:
    """Where in a campaign file something was written."""

    file: Path
    line: int

    def fail(self, message: str) -> NoReturn:
        raise CampaignError(f"{self.file}:{self.line}: {message}".rstrip())


@dataclass(frozen=True)
class CodeRef:
    where: str | Path
    """A module's dotted name, or the absolute path of a file."""
    name: str
    """May be dotted, as in `Class.method`."""
    source: Source
    in_script: bool = False
    """Its file is a program, of which only the definitions may be run."""

    def __str__(self) -> str:
        return f"{self.where.name if isinstance(self.where, Path) else self.where}:{self.name}"


@dataclass(frozen=True)
class TensorInput:
    shape: tuple[int, ...]
    dtype: str
    fill: Fill = "normal"
    randint: tuple[int, int] | None = None
    """Low is included and high is not."""
    layout: Layout = "contiguous"


@dataclass(frozen=True)
class Problem:
    """One concrete size of a key."""

    shape: Shape
    """Every name of the row, whether it is in the key or not."""
    dtype: str
    inputs: dict[str, TensorInput | Value] | None
    """In the order written. None where a function makes the inputs."""


@dataclass(frozen=True)
class KeyPlan:
    key: Key
    timed: Problem
    also_proven: tuple[Problem, ...]
    """The buckets' lowest, highest and ragged sizes, and listed shapes that differ outside the key."""


@dataclass(frozen=True)
class Rules:
    # On an H100, over the 179 keys of the bundled campaigns and the reference sweep, a winner's worst sample
    # was at most 1.76 x the fastest sample of any config, and at most 0.26 x the oracle's time.
    vs_best: float | None = 10.0
    # Its margin is wide because a reference may take a shortcut that its kernel cannot.
    vs_oracle: float | None = 1000.0
    compile_timeout_s: float = 120.0
    launch_timeout_s: float = 30.0
    memory_limit_bytes: int | None = None
    swap: Literal["auto", "always", "never"] = "auto"
    refusals: tuple[CodeRef, ...] = ()
    on_fault: Literal["stop", "continue"] = "stop"


@dataclass(frozen=True)
class Condition:
    """One expression of `where`."""

    expression: Expression
    source: Source


@dataclass(frozen=True)
class KernelPlan:
    """All that a kernel's keys have in common."""

    name: str
    """`campaign/kernel`."""
    source: Source
    """Its file is the campaign's, as the user named it."""
    campaign_file: Path
    """Absolute."""
    rules: Rules
    call: CodeRef
    kernel: CodeRef | None = None
    reference: CodeRef | None = None
    check: CodeRef | None = None
    baseline: CodeRef | None = None
    make_inputs: CodeRef | None = None
    inputs_digest: str = ""
    """Changes when the declared inputs mean something else, and not when they are only spelt otherwise."""
    tolerance: dict[str, float] = field(default_factory=dict)
    """By dtype. A lone number is filed under `*`."""
    configs: tuple[Config, ...] | None = None
    """Without repeats, before `where`. None: the kernel's own `@triton.autotune` list."""
    parameter_sources: dict[str, Source] = field(default_factory=dict)
    """Where each name in `grid`, `configs` and `default` is first written."""
    config_conditions: tuple[Condition, ...] = ()
    shape_conditions: tuple[Condition, ...] = ()
    open_conditions: tuple[Condition, ...] = ()
    """Those on configs that name a size outside the key, which a launch may give any value."""
    default: Config | None = None
    key_readers: dict[str, str] = field(default_factory=dict)
    """The expression that reads a key's name from a launch's arguments, where `key` is a mapping."""
    size_sources: dict[str, list[tuple[str, int]]] = field(default_factory=dict)
    """The declared inputs that have a shape's name as a dimension, each with the axis."""
    captured: Path | None = None
    """The folder of recorded launches that stand in for `call` and `inputs`."""
    store: Path | None = None
    """Where the other autotuned kernels of the call find their winners."""
    timing: Timing = "cold"
    search: Search = "exhaustive"
    deterministic: bool = False

    @property
    def judged_by(self) -> Against:
        return "check" if self.check else "reference" if self.reference else "application"


@dataclass(frozen=True)
class Campaign:
    name: str
    file: Path
    kernels: tuple[tuple[KernelPlan, tuple[KeyPlan, ...]], ...]
