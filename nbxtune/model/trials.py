"""The requests and results that pass between the main process and the code that runs kernels."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from nbxtune.model.guards import ProbePlan, ProvenLaunch
from nbxtune.model.keys import Config
from nbxtune.model.spec import KernelSpec, Problem, Timing
from nbxtune.model.verdicts import Exclusion

# A kernel may seem this much faster than the limit, since what it writes can stay in the cache.
_SLACK = 1.1

INTERPRETER = "cpu-interpreter"


class Limits(NamedTuple):
    """A card's least launch time and memory speed, as the timer measured them. 0 means unknown."""

    empty_us: float = 0.0
    """The time of a kernel that does one load and one store, and nothing else."""
    us_per_byte: float = 0.0

    def least_us(self, data_bytes: int, took_us: float) -> float:
        """Returns a lower bound on a launch's time, from its tensors' bytes and one measured time."""
        moving_all_us = self.empty_us + data_bytes * self.us_per_byte
        # A launch that is faster than that uses only a part of its tensors, as with a cache or a table.
        return moving_all_us if moving_all_us <= _SLACK * took_us else self.empty_us


class PlainCall(Enum):
    """A call that is timed beside the configs, and is not one."""

    DEFAULT = "the call left alone"
    BASELINE = "the baseline"


Trial: TypeAlias = Config | PlainCall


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
    """What to compile for. None in the interpreter, where nothing is compiled."""
    shares_host_memory: bool = False

    @property
    def is_rehearsal(self) -> bool:
        return self.name == INTERPRETER


@dataclass(frozen=True)
class Workload:
    """A kernel at one size, on the inputs of one seed."""

    spec: KernelSpec
    problem: Problem
    seed: int
    other_timing: Timing | None = None
    """Takes the place of the campaign's `timing`. The call is then never put in a CUDA graph."""

    @property
    def identity(self) -> object:
        """A value that tells a run's workloads apart. Seeds differ between keys, sizes and purposes."""
        return self.seed, repr(self.problem.shape)


@dataclass(frozen=True)
class KernelSource:
    """A `@triton.jit` function's fingerprint and file, by which `lookup` and the exports notice an edit."""

    fingerprint: str
    file: str = ""
    """Its source file. In an entry, that is relative to the campaign, and empty outside the project."""
    digest: str = ""
    """Its `source_digest`, to check the file when the function is not imported."""
    is_pruned: bool = False
    """Whether its autotuner drops some configs at some launches."""


@dataclass(frozen=True)
class KernelFacts:
    """What can be known only by importing a kernel's code."""

    fingerprint: dict[str, str]
    runs_alone: bool = True
    """Whether `call` can run without being given a `config`."""
    own_grid: str = ""
    """A digest of the kernel's `@triton.autotune` list and its pruning."""
    function: str = ""
    """The `@triton.jit` function's name. This and `tunable_names` are empty if `call` takes a `config`."""
    tunable_names: tuple[str, ...] = ()
    config_list: str = ""
    """A digest of the values in the kernel's `@triton.autotune` list."""
    sources: dict[str, KernelSource] = field(default_factory=dict)
    """The source of the kernel by its name, or of each kernel that `call` launches if it takes a `config`."""


@dataclass(frozen=True)
class Binary:
    """One specialisation of a kernel, to be compiled."""

    id: str
    recipe: bytes = b""
    """What another process needs to compile it. Left out if the compile pool has been given it already."""
    is_launcher: bool = False
    """Whether to build only the C stub that launches it."""
    cost: float = 0.0
    """A guess that ranks binaries by the time that they take to compile."""
    family: str = ""
    """A name shared by similar binaries, which may compile much faster once one of them is compiled."""


@dataclass(frozen=True)
class CompileJob:
    spec: KernelSpec
    target: Target
    card_name: str
    binary: Binary | None
    """The binary to compile, or None to only import the kernel's code."""


@dataclass(frozen=True)
class EarlyCompiles:
    """The binaries that a running program's kernel would need under its other configs."""

    VARIABLE: ClassVar = "NBXTUNE_EARLY_COMPILES"
    """The environment variable that names the folder into which the program writes these."""
    SUFFIX: ClassVar = ".request"

    module: str
    target: Target
    card_name: str
    recipes: list[tuple[str, bytes]]
    """The `family` and `recipe` of each binary, as in `Binary`."""


@dataclass(frozen=True)
class Built:
    """The result of a compile."""

    exclusion: Exclusion | None = None
    seconds: float = 0.0
    resources: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Traced:
    """What a dry run of one trial found: the binaries and the memory that it needs."""

    binaries: tuple[str, ...] = ()
    launchers: tuple[str, ...] = ()
    """The ids of the C stubs that launch them, which are also built ahead."""
    needed_bytes: int = 0
    data_bytes: int = 0
    """The size of the call's inputs and results."""
    exclusion: Exclusion | None = None
    error: Exclusion | None = None
    """An error that may only be due to the launches that were skipped."""


@dataclass(frozen=True)
class Survey:
    """What a dry run of the unchanged call found: its default config, and the configs to try."""

    default: Config | None = None
    """The values that it gives the tuned parameters, where one config can say that."""
    own_configs: tuple[Config, ...] = ()
    """What the kernel's own pruning keeps of its `@triton.autotune` list."""
    other_defaults: tuple[Config, ...] = ()
    """Further configs to beat, where the campaign's `default` function gives several."""
    guessed: tuple[Config, ...] = ()
    """The configs that `grid: auto` adds. Only that sets this field and those below."""
    held: dict[str, str] = field(default_factory=dict)
    """The constexprs that are not searched, each with the reason."""
    grid_formulas: str = ""
    grid_tiles: tuple[str, ...] = ()
    """The tiles that the launch grid depends on. A config that changes one needs `grid_formulas`."""


@dataclass(frozen=True)
class ProofPlan:
    """What a winner's proof does at one size."""

    launches: int
    default: Trial | None = None
    """The config to compare with: the winner fails only where this one is right. None if there is none."""
    kinds: Literal["all", "ends", "none"] = "none"
    """Which kinds of values it tries. `ends` are the spikes at the first and last index of each axis."""
    checks_addresses: bool = False
    tries_without_kernel: bool = False
    crashes: dict[str, Exclusion] = field(default_factory=dict)
    """The parts of this proof that have killed a worker before, by name. They are not run again."""


@dataclass(frozen=True)
class BitsPlan:
    """How a config's bits are compared with the default's, at one size."""

    anchor: Problem | None
    """Under `invariant`, the shape whose output rows this one's must equal bit for bit."""
    is_proof: bool = False
    """Whether to compare on many kinds of values, as a proof does, and not only on the declared ones."""
    unserved: tuple[Problem, ...] = ()
    """The shapes at which to check whether a launch that misses would give other bits."""
    crashes: dict[str, Exclusion] = field(default_factory=dict)
    """The parts that have killed a worker before, by name. They are not run again."""


@dataclass(frozen=True)
class ProbeRequest:
    plan: ProbePlan
    winner: Config
    default: Trial | None
    """The config to compare with, if the program's own cannot be compared with the winner."""
    crashes: dict[str, Exclusion]
    """The parts that have killed a worker before, by name. They are not run again."""


@dataclass(frozen=True)
class Checked:
    """The outcome of one screened launch, or the worst of several."""

    exclusion: Exclusion | None = None
    deviation: float = 0.0
    tolerance: float = 0.0
    wall_us: float = 0.0
    """The launch's time on the host's clock, which is never less than the device's."""
    launches: int = 1
    bitwise: bool = True
    proven_launches: tuple[ProvenLaunch, ...] = ()
    caveats: dict[str, str] = field(default_factory=dict)
    """What the default config gets wrong too, by cause. Only a proof sets this and the fields below."""
    kinds_of_values: int = 0
    addresses_checked: bool = False
    passes_without_kernel: bool = False
    other_kernels: frozenset[str] = frozenset()
    """The names of the other kernels that the call launches."""


@dataclass(frozen=True)
class Samples:
    times_us: list[float]
    control_us: list[float] = field(default_factory=list)
    """The times of the control: a fixed piece of work that is slow only when the card is busy."""
    quiet_control_us: float | None = None
    """The control's time on this card when nothing disturbs it."""
    clocks_mhz: dict[str, int] = field(default_factory=dict)
    overhead_us: float = 0.0
    """What the timer itself adds to each of the times."""
    limits: Limits = field(default_factory=Limits)
