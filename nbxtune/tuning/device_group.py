"""The cards of one kind, under one version of Triton. They share a run's keys, and any can take any key."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace

from nbxtune.executor.interface import Executor, Node, NoWorkersError, WorkerContext, WorkerLostError
from nbxtune.model.errors import UsageError
from nbxtune.model.events import KeyFinished, KeyResult, Outcome, RunStarted, kind_label
from nbxtune.model.keys import Key
from nbxtune.model.spec import KernelSpec, Rules
from nbxtune.model.text import count
from nbxtune.model.trials import KernelFacts
from nbxtune.model.verdicts import Tag
from nbxtune.tuning.card import Card
from nbxtune.tuning.compiler import Compiler, compile_pool
from nbxtune.tuning.effort import DeviceTimes
from nbxtune.tuning.event_loop import StartTask
from nbxtune.tuning.health import DeviceHealth, KeyHistory
from nbxtune.tuning.run import Run
from nbxtune.tuning.scheduler import CardsRetiredError, Scheduler
from nbxtune.worker.device_worker import CallFailedError, DeviceWorker
from nbxtune.worker.runtime import Runtime

# Enough to keep the compile pool ahead of the cards. Each open key holds its candidates in memory.
_OPEN_KEYS_PER_CARD, _FEWEST_OPEN_KEYS = 16, 128

_COUNTING_S = 120.0


async def open_groups(run: Run, executor: Executor, runtime: Runtime, keys: int) -> list[DeviceGroup]:
    """Starts the workers of every node, and sorts their cards into groups."""
    jobs = run.options.jobs
    nodes = executor.nodes(run.directory, jobs)
    opened = await asyncio.gather(
        *(open_cards(n, runtime, run.start_task, jobs=jobs, keys=keys) for n in nodes)
    )
    unusable = [pair for _, errors in opened for pair in errors.items()]
    kinds: dict[tuple[str, str], list[Card]] = {}
    for card in (card for cards, _ in opened for card in cards):
        kinds.setdefault((card.info.name, card.info.triton), []).append(card)
    if not kinds:
        name, error = unusable[0]
        raise NoWorkersError(f"{name}: {error}") if unusable[1:] or run.options.ray else error
    for kind, cards in kinds.items():
        run.emit(
            RunStarted(*kind, executor.remark, tuple(dict.fromkeys(card.name for card in cards if card.name)))
        )
    for name, error in unusable:
        run.note_retired(name, str(error))
    run.working_groups = len(kinds)
    return [DeviceGroup(run, cards, is_only_kind=len(kinds) == 1) for cards in kinds.values()]


class DeviceGroup:
    """The cards of one kind, with their scheduler, their compilers and their keys' results."""

    def __init__(self, run: Run, cards: Sequence[Card], *, is_only_kind: bool) -> None:
        self.run = run
        self.device = cards[0].info
        self.health = DeviceHealth(cards)
        self.scheduler = Scheduler(self.health)
        self.compilers = list(dict.fromkeys(card.compiler for card in cards if card.compiler))
        self._said: set[str] = set()
        self.device_times = DeviceTimes()
        self.tuned_functions: set[str] = set()
        """The names of the Triton kernels whose winners this run may store."""
        self.joint_proofs = asyncio.Lock()
        self._results: dict[Key, KeyResult] = {}
        self._prefix = "" if is_only_kind else f"{kind_label(self.device.name, self.device.triton)}: "
        run.devices.append(self.device.name)
        run.compile_pools.update(compiler.pool for compiler in self.compilers)
        for card in cards:
            run.start_task(self._use_idle_time(card))

    @property
    def compile_workers(self) -> int:
        return sum(compiler.pool.size for compiler in self.compilers)

    async def describe(self, spec: KernelSpec) -> KernelFacts:
        """Imports a kernel's code in a worker, and returns its facts. Raises if no card is left."""
        for compiler in self.compilers:
            compiler.import_code(spec)
        while True:
            async with self.scheduler.borrow((), None) as card:
                try:
                    return await card.call(spec.rules, DeviceWorker.describe, spec)
                except NoWorkersError as error:
                    self.lose(card, error)
                except CallFailedError as failure:
                    why = failure.exclusion
                    spec.source.fail(
                        f"the code of {spec.name} cannot be loaded: {why}. Try importing it by hand."
                    )

    async def work_through(self, keys: Iterable[Callable[[], Awaitable[None]]], *, all_at_once: bool) -> None:
        """Runs each key's coroutine as a task, a limited number at a time, until no card is left."""
        usual = max(_FEWEST_OPEN_KEYS, _OPEN_KEYS_PER_CARD * len(self.health.working))
        room = asyncio.Semaphore(2**62 if all_at_once else usual)

        async def work_on(key: Callable[[], Awaitable[None]]) -> None:
            with contextlib.suppress(CardsRetiredError):
                await key()
            room.release()

        async with asyncio.TaskGroup() as tasks:
            for key in keys:
                await room.acquire()
                if self.health.working:
                    tasks.create_task(work_on(key))
                    # Lets this key reach its card before the next one is set up.
                    await asyncio.sleep(0)
                else:
                    break

    def say(self, tag: Tag | None, text: str) -> None:
        self.run.say(tag, self._prefix + text)

    def say_once(self, text: str, *, about: str = "") -> None:
        """Says a text unless it has been said, or another has been about the same thing."""
        if text and (about or text) not in self._said:
            self._said.add(about or text)
            self.say(None, text)

    def fault(self, text: str, *, go_on: bool) -> None:
        self.run.fault(self._prefix + text, go_on=go_on)

    def report(self, event: KeyFinished) -> None:
        result = self._results[event.result.key] = self._stamped(event.result)
        self.run.emit(replace(event, result=result))

    def result_of(self, key: Key, why_unfinished: str) -> KeyResult:
        return self._results.get(key) or self._stamped(KeyResult(key, Outcome.UNFINISHED, why_unfinished))

    def key_finished(self, history: KeyHistory, card: Card) -> None:
        """Retires the cards that have failed too often on keys that other cards then finished."""
        for failure in self.health.key_finished(history, card):
            if self.health.retire(failure.card.name, even_the_last=False):
                why = f"It keeps failing where others do not, last with: {failure.text}."
                self.run.note_retired(failure.card.name, why)
        if history.failures:
            self.scheduler.review()

    def lose(self, card: Card, error: NoWorkersError) -> None:
        """Retires a card that can run nothing any more. The run stops if it was the last."""
        if not self.health.retire(card.name, even_the_last=True):
            return
        self.scheduler.review()
        if self.health.working:
            self.run.note_retired(card.name, str(error))
        else:
            self.run.working_groups -= 1
            where = f"{card.name}: " if card.node.name or self.run.retired else ""
            self.fault(f"{where}{error}", go_on=self.run.working_groups > 0)

    async def _use_idle_time(self, card: Card) -> None:
        """Has the worker load binaries as they are built, whenever no key wants its card."""
        known = 0
        with contextlib.suppress(CardsRetiredError):
            while card.compiler:
                await card.compiler.wait_for_news(known)
                async with self.scheduler.borrow((math.inf,), [card]):
                    news = len(card.compiler.news)
                    try:
                        known = known if await card.call(Rules(), DeviceWorker.use_idle_time) else news
                    except CallFailedError:
                        # The key that needs this will meet the same failure, and know whom to blame.
                        known = news
                    except NoWorkersError as error:
                        self.lose(card, error)

    def _stamped(self, result: KeyResult) -> KeyResult:
        return replace(result, device=self.device.name, triton=self.device.triton)


async def open_cards(
    node: Node, runtime: Runtime, start_task: StartTask, *, jobs: int | None, keys: int
) -> tuple[list[Card], dict[str, NoWorkersError]]:
    """Starts a node's workers. Returns the cards that work, and by name why the others do not."""
    try:
        usual_jobs = await node.start()
        jobs = jobs or usual_jobs
        pool = compile_pool(node, jobs)
        if node.choice.kind == "card":
            start_task(pool.run())
            openings = await _start_opening(node, runtime)
        elif node.choice.kind == "offline":
            openings = dict([_opening(Card(node, runtime, ""))])
        else:
            # The interpreter compiles nothing and its times mean nothing, so every core can take a key.
            workers = max(1, min(jobs, keys))
            openings = dict(_opening(Card(node, runtime, node.name or "cpu")) for _ in range(workers))
    except NoWorkersError as error:
        return [], {node.name: error}
    unusable = {card.name: why for card, opening in openings.items() if (why := await opening)}
    cards = [card for card in openings if card.name not in unusable]
    compilers = {c.info.target: Compiler(pool, runtime, node.choice, c.info) for c in cards if c.info.target}
    for card in cards:
        card.compiler = compilers[card.info.target] if card.info.target else None
    return cards, unusable


async def _start_opening(node: Node, runtime: Runtime) -> dict[Card, asyncio.Task[NoWorkersError | None]]:
    """Starts opening each card. The first opens during the count, so that a lone card never waits."""

    def opening(index: int) -> tuple[Card, asyncio.Task[NoWorkersError | None]]:
        return _opening(Card(node, runtime, f"{node.name} cuda:{index}".lstrip(), index))

    asked = node.choice.cards
    first = opening(asked[0] if asked else 0)
    # A count of none is a broken driver, of which the first card's worker gives the better account.
    visible = 0 if asked == (0,) else await _count_cards(node, runtime)
    _require_visible(asked, visible)
    return dict([first, *map(opening, (asked or range(visible))[1:])])


def _opening(card: Card) -> tuple[Card, asyncio.Task[NoWorkersError | None]]:
    async def why_unusable() -> NoWorkersError | None:
        try:
            await card.open()
        except NoWorkersError as error:
            return error
        return None

    return card, asyncio.create_task(why_unusable())


async def _count_cards(node: Node, runtime: Runtime) -> int:
    """Counts the cards in a process of its own, since one that has asked the driver cannot fork."""
    worker = await node.spawn(_with_counting_deadline)
    try:
        return await worker.call(_count, runtime)
    except WorkerLostError:
        return 0
    finally:
        await worker.end()


def _with_counting_deadline(context: WorkerContext) -> WorkerContext:
    context.heartbeat.post(None, _COUNTING_S)
    return context


def _count(context: WorkerContext, runtime: Runtime) -> int:
    return runtime.count_cards()


def _require_visible(asked: Sequence[int], visible: int) -> None:
    if visible and (missing := [index for index in asked if index >= visible]):
        known = "cuda:0" if visible == 1 else f"cuda:0 to cuda:{visible - 1}"
        raise UsageError(
            f"--device: there is no card cuda:{missing[0]}. This machine shows {count(visible, 'card')}: "
            f"{known}. Name one of those, or check CUDA_VISIBLE_DEVICES."
        )
