"""The interface between the tuning steps and what runs kernels: Triton, a replay or a test's fake."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from nbxtune.model.events import Resources
from nbxtune.model.guards import Probed
from nbxtune.model.keys import Config
from nbxtune.model.spec import KernelSpec
from nbxtune.model.trials import (
    Binary,
    BitsPlan,
    Checked,
    DeviceInfo,
    KernelFacts,
    ProbeRequest,
    ProofPlan,
    Samples,
    Survey,
    Traced,
    Trial,
    Workload,
)
from nbxtune.model.verdicts import ExcludedError, Exclusion
from nbxtune.rules.slowness import Budget


class Runner(Protocol):
    """Runs kernels for a worker. The methods with a body suit a runner with no device and no binaries."""

    info: DeviceInfo

    def describe(self, spec: KernelSpec) -> KernelFacts:
        """Imports the kernel's code, and returns what that shows."""

    def survey(self, workload: Workload) -> Survey:
        """Runs the call as it is written, with its launches skipped, to learn its own configs."""

    def propose(self, workloads: Sequence[Workload]) -> Survey:
        """Like `survey`, for `grid: auto`. It takes each of the key's sizes, the timed one first."""
        return self.survey(workloads[0])

    def trace(self, workload: Workload, trials: Mapping[str, Trial]) -> dict[str, Traced]:
        """Runs the call with its launches skipped, to learn each trial's binaries and memory."""

    def keep_inputs(self, workload: Workload) -> None:
        """Says that the workload about to be traced will come back, so that its inputs are worth keeping."""
        return

    def release_inputs(self, workload: Workload) -> None:
        """Frees the inputs that were kept for this workload."""
        return

    def prepare(self, workload: Workload) -> float | None:
        """Makes the inputs and the expected result. Returns the time that the reference took, in us."""

    def screen(self, workload: Workload, trial: Trial, budget: Budget | None) -> Checked:
        """Launches once on guarded inputs, and compares the result with the expected one."""

    def sample(self, workload: Workload, trials: Mapping[str, Trial], order: Sequence[str]) -> Samples:
        """Times one launch for each id in `order`."""

    def resized(
        self,
        workload: Workload,
        configs: Mapping[str, Config],
        changes: Sequence[tuple[str, int]],
        require: Callable[[Sequence[Traced]], None],
    ) -> Iterator[tuple[tuple[str, int], Callable[[Sequence[str]], Samples]]]:
        """Yields each (size, value) that a copy of the launch can take, with a function that times it."""
        return iter(())

    def holding(self, workloads: Sequence[Workload]) -> contextlib.AbstractContextManager[object]:
        """Keeps the inputs of several versions of a kernel at once, so that they can be timed in turns."""
        return contextlib.nullcontext()

    def compare_results(self, old: Workload, new: Workload) -> str:
        """Runs two versions of a kernel as they are written, on the same data. Says how they differ."""
        return ""

    def prove(self, workload: Workload, trial: Trial, plan: ProofPlan) -> Checked:
        """Checks several launches on fresh inputs, and notes their arguments for the entry's guards."""

    def compare_bits(self, workload: Workload, trial: Trial, plan: BitsPlan) -> Checked:
        """Compares the outputs with the default config's, bit for bit."""
        return Checked()

    def probe(
        self, workload: Workload, request: ProbeRequest, require: Callable[[Sequence[Traced]], None]
    ) -> Probed:
        """Repeats a launch of the proof with other integers. `require` raises if a binary is not compiled."""
        return Probed()

    def binary(self, name: str) -> Binary | None:
        """Says how to compile a binary that a trace has named. None if no other process can."""
        return None

    def resources(self, binaries: Sequence[str]) -> Resources | None:
        """Says what the tuned kernel uses of the card, given the binaries of a call that has run."""
        return None

    def load(self, binary: str) -> None:
        """Loads a compiled binary onto the card."""
        return

    def warm_up(self, workload: Workload, trial: Trial) -> None:
        """Makes torch and its libraries load what this kernel's screen will need."""
        return

    def synchronize(self) -> None:
        return

    def hosting(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context that every use of the runner must be in, such as the card's lock."""
        return contextlib.nullcontext()

    def recover(self, error: BaseException) -> tuple[Exclusion, bool]:
        """Says why a method failed, and whether this process can still be used."""
        if isinstance(error, ExcludedError):
            return error.exclusion, True
        raise error
