"""Several cards. Interpreter workers stand in for them, under the names of cards."""

import itertools
import json
from collections import defaultdict

import pytest

from tests.support import axpy

FAKE_CARDS = """
import dataclasses, os
from nbxtune.devices import discovery, opening

NAMES = {names!r}
os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
discovery._installed_backend = lambda: "fake"
discovery.count_cards = lambda: len(NAMES)

def open_device(choice):
    from nbxtune.devices.interpreter import Interpreter
    if NAMES[choice.index] is None or os.path.exists(f"dead-{{choice.index}}"):
        raise RuntimeError("fell off the bus")
    os.environ["CARD"] = str(choice.index)
    device = Interpreter()
    device.info = dataclasses.replace(device.info, name=NAMES[choice.index])
    return device

opening.open_device = open_device
"""
HOST_CODE = """
import os, sound

def run(x, y, config):
    trouble = os.getenv(f"TROUBLE_{os.environ['CARD']}")
    if trouble == "crash" and config["BLOCK"] == 128:
        os._exit(1)
    if trouble == "die":
        open(f"dead-{os.environ['CARD']}", "w").close()
        os._exit(1)
    if config["BLOCK"] == 512:
        raise ValueError("a real bug")
    result = sound.axpy_by_config(x, y, config)
    return result + 1 if trouble == "wrong" else result

def reference(x, y):
    with open("oracle-calls", "a") as calls:
        print(len(x), os.environ["CARD"], file=calls)
    return sound.axpy_reference(x, y)
"""
NO_RATIOS = {"slow": None}


def cards(project, *names):
    project.write("on_cards.py", HOST_CODE)
    return project.at_startup(FAKE_CARDS.format(names=names))


def kernel(keys, blocks):
    code = {"kernel": None, "call": "on_cards.py:run", "reference": "on_cards.py:reference"}
    return axpy(**code, shapes={"n": list(range(20, 20 + keys))}, grid={"BLOCK": blocks})


def test_like_cards_share_the_keys_and_unlike_cards_each_tune_them_all(project):
    env = cards(project, "Fake A", "Fake A", "Fake B")
    campaign = project.campaign(rules=NO_RATIOS, k=kernel(6, [32, 64, 128, 256]))
    ran = project.run("sweep", campaign, "--budget", "10m", "--json", env=env)
    first, second = ran.lines("DEVICE")
    assert "Fake A" in first and "cuda:0, cuda:1" in first and "Fake B" in second and "cuda:2" in second
    expected = sorted((name, n) for name in ("Fake A", "Fake B") for n in range(20, 26))
    assert sorted((entry["device"], entry["key"]["n"]) for entry in project.entries()) == expected
    assert sorted((key["device"], key["key"]["n"]) for key in ran.json["keys"]) == expected
    assert sum("] Fake B, Triton" in line for line in ran.lines("WINNER")) == 6
    assert ran.lines("SUMMARY")[0].count("6 keys on Fake") == 2 and ran.err.count("\nOn Fake") == 2
    assert {event["card"] for event in ran.finished} == {"cuda:0", "cuda:1", "cuda:2"}
    assert all(sum(key["verdicts"].values()) == 4 and not key["partial"] for key in ran.json["keys"])

    # A budget takes two rounds over four configs, and each round asks the oracle.
    asked_on = defaultdict(list)
    for n, card in map(str.split, (project.folder / "oracle-calls").read_text().splitlines()):
        asked_on[n, card == "2"].append(card)
    assert len(asked_on) == 12 and all(len(on) > 2 and len(set(on)) == 1 for on in asked_on.values())

    certified = project.run("certify", "--device", "cuda:1,2", "--max-slowdown", "100000%", env=env)
    assert sorted(event["card"] for event in certified.finished) == ["cuda:1"] * 6 + ["cuda:2"] * 6
    assert len(project.invoke("sweep", "--replay", ran.run_directory).lines("WINNER")) == 6


def test_failing_cards_are_retired_and_only_a_config_that_fails_everywhere_is_blamed(project):
    env = {**cards(project, "Fake", "Fake", "Fake", None), "TROUBLE_1": "crash", "TROUBLE_2": "wrong"}
    campaign = project.campaign(rules=NO_RATIOS, k=kernel(16, [64, 128]), buggy=kernel(1, [64, 512]))
    ran = project.run("sweep", campaign, "--keep-going", "--json", env=env, expect=3)
    (fault,) = ran.lines("FAULT")
    assert "c/buggy" in fault and "BLOCK=512" in fault and "a real bug" in fault
    assert sorted(ran.json["retired"]) == ["cuda:1", "cuda:2", "cuda:3"]
    assert "fell off the bus" in ran.lines("DEVICE")[1] and "retired cuda:3" in ran.lines("SUMMARY")[0]
    assert [key["verdicts"] for key in ran.json["keys"][:16]] == [{"won": 1, "beaten": 1}] * 16
    assert [event["card"] for event in ran.finished] == ["cuda:0"] * 17 and len(project.entries()) == 17
    assert not ran.lines("SCREEN") and not project.processes()

    stored = project.snapshot()
    few = [f"--only=n={n}" for n in (21, 22, 23, 24)]
    certified = project.run("certify", *few, "--device", "cuda:0,2", "--max-slowdown", "100000%", env=env)
    assert "moves from cuda:2 to cuda:0: the stored winner failed there" in certified.out
    assert not certified.lines("REVOKED") and project.snapshot() == stored


def test_the_last_card_of_a_kind_is_a_fault_and_other_kinds_finish(project):
    env = {**cards(project, "Fake A", "Fake B"), "TROUBLE_1": "die"}
    campaign = project.campaign(rules=NO_RATIOS, k=kernel(3, [128, 64]))
    ran = project.run("sweep", campaign, "-k", "--json", env=env, expect=3)
    assert "] Fake B, Triton" in ran.lines("FAULT")[-1] and "fell off the bus" in ran.lines("FAULT")[-1]
    outcomes = [(key["device"], key["outcome"]) for key in ran.json["keys"]]
    assert outcomes == [("Fake A", "tuned")] * 3 + [("Fake B", "unfinished")] * 3


@pytest.mark.parametrize(
    ("device", "complaint"),
    [
        ("cuda:0,2", "no card cuda:2. This machine shows 2 cards"),
        ("cuda:1,1", "twice"),
        ("cuda:0,", "Use auto"),
    ],
)
def test_a_bad_list_of_cards_exits_2(project, device, complaint):
    env = cards(project, "Fake", "Fake")
    ran = project.run("sweep", project.campaign(k=axpy()), "--device", device, env=env, expect=2)
    assert complaint in ran.err and not project.processes()


@pytest.mark.gpu
def test_a_named_card_is_used_and_one_that_is_not_there_is_refused(project):
    campaign = project.campaign(k=axpy())
    (key,) = project.run("sweep", campaign, "--device", "cuda:0").finished
    assert key["card"] == "cuda:0" and key["result"]["outcome"] == "tuned" and key["compile_s"] > 0
    assert "no card cuda:99" in project.run("sweep", campaign, "--device", "cuda:0,99", expect=2).err
    assert not project.processes()


@pytest.mark.gpu
def test_two_sweeps_take_turns_on_one_card(project):
    project.write(
        "watched.py",
        """
        import os, time, sound

        def reference(x, y):
            began = time.monotonic()
            time.sleep(0.1)
            with open("spans", "a") as spans:
                print([began, time.monotonic(), os.getpid()], file=spans)
            return sound.axpy_reference(x, y)
        """,
    )
    campaign = project.campaign(k=axpy(reference="watched.py:reference", shapes={"n": list(range(100, 112))}))
    sweeps = [project.start("sweep", campaign, "--device", "cuda:0", "--store", name) for name in "ab"]
    printed = [sweep.communicate()[0] for sweep in sweeps]
    assert [sweep.returncode for sweep in sweeps] == [0, 0], printed
    spans = sorted(map(json.loads, (project.folder / "spans").read_text().splitlines()))
    pairs = list(itertools.pairwise(spans))
    assert all(earlier[1] <= later[0] for earlier, later in pairs)
    assert sum(earlier[2] != later[2] for earlier, later in pairs) > 1, "the sweeps never met"
