"""What the runner asks of a device, and what it hears back."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

from nbxtune.core.coverage import Witnessed
from nbxtune.core.keys import Config
from nbxtune.core.plan import KernelPlan, Problem
from nbxtune.core.verdicts import Exclusion

INTERPRETER = "cpu-interpreter"


class Rival(Enum):
    """Timed beside the candidates, without being a config."""

    LEFT_ALONE = "the call left alone"
    BASELINE = "the baseline"


Trial: TypeAlias = Config | Rival


@dataclass(frozen=True)
class Target:
    """What binaries are compiled for."""

    backend: str
    arch: int | str
    warp_size: int
    shared_bytes: int


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    triton: str
    target: Target | None = None
    """None where nothing is compiled."""
    shares_host_memory: bool = False

    @property
    def is_rehearsal(self) -> bool:
        return self.name == INTERPRETER


@dataclass(frozen=True)
class Subject:
    """A kernel at one size, on the inputs of one seed."""

    plan: KernelPlan
    problem: Problem
    seed: int


@dataclass(frozen=True)
class KernelFacts:
    """What can be known only by importing a kernel's code."""

    fingerprint: dict[str, str]
    runs_alone: bool = True
    """False where `call` cannot do without a `config`."""
    own_grid: str = ""
    """A digest of the kernel's `@triton.autotune` list and its pruning."""
    function: str = ""
    """The kernel's own name. Empty where `call` takes a `config`, as is the next."""
    tunable_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Binary:
    """One specialisation of a kernel, to be compiled."""

    id: str
    recipe: bytes | None
    """Left out once the worker has sent it."""
    launcher_id: str = ""
    """Equal for binaries that share the host code that launches them."""


@dataclass(frozen=True)
class Built:
    exclusion: Exclusion | None = None
    seconds: float = 0.0
    resources: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Traced:
    """A dry run of one trial."""

    binaries: tuple[Binary, ...] = ()
    needed_bytes: int = 0
    exclusion: Exclusion | None = None
    stumble: Exclusion | None = None
    """An error that may only be due to the launches that were skipped."""


@dataclass(frozen=True)
class Survey:
    """A dry run of the call left alone."""

    default: Config | None = None
    """The values that it gives the tuned parameters, where one config can say that."""
    own_configs: tuple[Config, ...] = ()
    """What the kernel's own pruning keeps of its `@triton.autotune` list."""


@dataclass(frozen=True)
class Opened:
    """The inputs are made and the oracle has answered."""

    oracle_us: float | None = None
    swap_bytes: int | None = None


@dataclass(frozen=True)
class Checked:
    """The outcome of one guarded launch, or the worst of several."""

    exclusion: Exclusion | None = None
    deviation: float = 0.0
    tolerance: float = 0.0
    wall_us: float = 0.0
    """On the host's clock, so never less than the device's time."""
    launches: int = 1
    bitwise: bool = True
    witnessed: tuple[Witnessed, ...] = ()
    swap_bytes: int | None = None


@dataclass(frozen=True)
class Samples:
    times_us: list[float]
    control_us: list[float] = field(default_factory=list)
    """A fixed piece of work, timed before each sample, and at times by itself."""
    quiet_control_us: float | None = None
    """What that work takes on this card when nothing disturbs it."""
    clocks_mhz: dict[str, int] = field(default_factory=dict)
    swap_bytes: int | None = None
