"""How the timer queues its samples, on a simulated card."""

import random
import types

import pytest
import torch

from nbxtune.devices import cuda_timer

FLUSH_US, KERNEL_US = 40, 10


class Card:
    """A queue of work, with the host's clock and the time at which the queue will be empty."""

    def __init__(self):
        self.now_us = self.idle_at_us = 0.0

    def queue(self, work_us):
        self.idle_at_us = max(self.idle_at_us, self.now_us) + work_us

    def synchronize(self):
        self.now_us = max(self.now_us, self.idle_at_us)

    def kernel(self, host_us, load_us):
        """Returns a launch. Its first call loads the binary, which waits for the card."""
        loads = [load_us] if load_us else []

        def launch():
            if loads:
                self.synchronize()
                self.now_us += loads.pop()
            self.now_us += host_us
            self.queue(KERNEL_US)

        return launch


class Event:
    def __init__(self, card):
        self.card = card

    def record(self, _stream):
        self.at_us = max(self.card.idle_at_us, self.card.now_us)

    def query(self):
        return self.card.now_us >= self.at_us

    def synchronize(self):
        self.card.now_us = max(self.card.now_us, self.at_us)

    def elapsed_time(self, later):
        return (later.at_us - self.at_us) / 1e3


@pytest.fixture
def card(monkeypatch):
    card = Card()

    def clock():
        return card.now_us / 1e6

    buffer = types.SimpleNamespace(zero_=lambda: card.queue(FLUSH_US), amax=None)
    monkeypatch.setattr(cuda_timer, "time", types.SimpleNamespace(perf_counter=clock, monotonic=clock))
    monkeypatch.setattr(cuda_timer, "_sleep_on_card", card.queue)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: buffer)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: Event(card))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: card)
    return card


@pytest.mark.parametrize("seed", range(20))
def test_loads_and_a_slow_host_are_in_no_sample_and_cost_only_their_own_time(card, seed):
    rng = random.Random(seed)
    costs_us = [(rng.choice([5, 30, 3000]), rng.choice([0, 1000, 50_000])) for _ in range(60)]
    runs = [card.kernel(*each) for each in costs_us]
    timer = cuda_timer.EventTimer(cuda_timer.SharedTimerState(4, dict), "cold", None)
    assert timer.sample(runs * 2, lambda _: None).times_us == pytest.approx([KERNEL_US] * 120)
    assert card.now_us < sum(load_us + 10 * host_us + 2000 for host_us, load_us in costs_us)
