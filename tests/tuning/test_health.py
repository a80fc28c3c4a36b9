"""Whether a failure is blamed on the config or on the card."""

from dataclasses import dataclass

from nbxtune.tuning.health import DeviceHealth, Failure, KeyHistory


@dataclass(frozen=True)
class Card:
    name: str
    node: str


def cards_on(*nodes):
    return [Card(f"{node}{number}", node) for number, node in enumerate(nodes)]


def failure(card, kind="crash", progress=0, **fields):
    return Failure(card, kind, "", progress, **fields)


def test_a_failure_stands_once_three_cards_of_two_nodes_have_met_it():
    cards = cards_on(*"aaaab")
    health, history = DeviceHealth(cards), KeyHistory()
    second = health.card_to_retry_on(history, failure(cards[0]))
    third = health.card_to_retry_on(history, failure(second))
    assert second is cards[4] and third in cards[1:4]
    assert health.card_to_retry_on(history, failure(third)) is None
    assert health.key_finished(history, third) == []
    assert all(health.card_to_retry_on(KeyHistory(), failure(card)) is None for card in cards)


def test_a_node_whose_cards_all_fail_gets_no_config_blamed():
    cards = cards_on(*"aaaab")
    health = DeviceHealth(cards)
    assert [health.card_to_retry_on(KeyHistory(), failure(card)) for card in cards[:4]] == [cards[4]] * 4


def test_when_cards_fail_differently_the_one_that_got_furthest_is_believed():
    good, bad = cards = cards_on(*"aa")
    health, to_retire = DeviceHealth(cards), []
    for _ in range(3):
        history = KeyHistory()
        assert health.card_to_retry_on(history, failure(good, "a real bug", progress=5)) is bad
        assert health.card_to_retry_on(history, failure(bad, "crash")) is good
        assert health.card_to_retry_on(history, failure(good, "a real bug", progress=5)) is None
        to_retire.append([each.card for each in health.key_finished(history, good)])
    assert to_retire == [[], [], [bad]]


def test_a_confirmed_fault_does_not_make_a_card_right_about_the_whole_key():
    good, bad = cards = cards_on(*"aa")
    health, history = DeviceHealth(cards), KeyHistory()
    assert health.card_to_retry_on(history, failure(good, "a real bug", 5, is_of_one_config=True)) is bad
    assert health.card_to_retry_on(history, failure(bad, "a real bug", is_of_one_config=True)) is None
    assert health.card_to_retry_on(history, failure(bad, "another bug", is_of_one_config=True)) is None
    assert health.card_to_retry_on(history, failure(bad, "no config passed")) is good


def test_rare_mishaps_never_retire_a_card():
    one, other = cards = cards_on(*"aa")
    health = DeviceHealth(cards)
    for mishap in range(10):
        health.card_to_retry_on(history := KeyHistory(), failure(one, mishap))
        assert health.key_finished(history, other) == []
        for _ in range(20):
            health.key_finished(KeyHistory(), one)
