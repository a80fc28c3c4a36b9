from dataclasses import replace

from nbxtune.model.guards import IntegerRange
from nbxtune.store.entry import Measurement, Proof
from tests.built import HOSTILE, agreed, entry, files_in, launching, store_of


def compared(project, nbxtune, old, new, *flags, expect):
    store_of(project.folder / "old", *old)
    store_of(project.folder / "new", *new)
    return nbxtune("diff", "old", "new", *flags, expect=expect)


def changes(ran):
    return {each["key"]["n"]: each["changes"] for each in ran.json["differences"]}


def test_diff_names_each_kind_of_change_and_gates_on_the_bad_ones(project, nbxtune):
    old = [entry(n) for n in range(1, 8)]
    new = [
        entry(2, status="revoked", reason=HOSTILE),
        entry(3, time_us=130.0),
        entry(4, time_us=70.0, config={"BLOCK": 128, "num_warps": 4}),
        entry(5, time_us=112.0),
        entry(6, time_us=104.0),
        agreed(7),
        entry(8),
    ]
    ran = compared(project, nbxtune, old, new, "--json", expect=1)
    assert changes(ran) == {
        1: ["removed"],
        2: ["removed"],
        3: ["slower"],
        4: ["faster", "config changed"],
        5: ["too close to call"],
        7: ["weakened"],
        8: ["added"],
    }
    assert ran.json["unchanged"] == 1
    shown = nbxtune("diff", "old", "new", expect=1).out
    assert "slower: c/k fp16 n=3: 100 us -> 130 us (0.77x)" in shown and "BLOCK 64 -> 128" in shown
    assert "\x1b" not in shown and "\x00" not in shown


def test_diff_passes_what_is_added_faster_or_within_the_limit(project, nbxtune):
    new = [entry(1, time_us=130.0), entry(2, time_us=50.0), entry(3)]
    ran = compared(project, nbxtune, [entry(1), entry(2)], new, "--max-slowdown", "50%", "--json", expect=0)
    assert changes(ran) == {2: ["faster"], 3: ["added"]}
    assert nbxtune("diff", "new", "new").out == "No change in 3 entries.\n"


def test_times_that_say_nothing_of_each_other_are_not_compared(project, nbxtune):
    old = [
        entry(1),
        entry(2),
        entry(3, device="cpu-interpreter"),
        entry(4, timing=Measurement("cold", control_us=30)),
    ]
    new = [
        entry(1),
        entry(1, device="Other card", time_us=900.0),
        entry(2, timing=Measurement("warm"), time_us=900.0),
        entry(3, device="cpu-interpreter", time_us=900.0),
        entry(4, timing=Measurement("cold", control_us=45), time_us=150.0),
        entry(5, proof=Proof("reference", 0, 1, ({"n": 2},)), time_us=900.0),
    ]
    shown = compared(project, nbxtune, [*old, entry(5)], new, expect=0).out
    assert "1 added, 5 unchanged" in shown and shown.count("not compared") == 3


def test_a_new_tritons_entry_is_held_against_the_newest_before_it(project, nbxtune):
    old = [entry(1, triton="3.9.0", time_us=300.0), entry(1, triton="3.10.0"), entry(2)]
    new = [*old[:2], entry(1, triton="3.11.0", time_us=200.0), entry(2, triton="3.11.0")]
    ran = compared(project, nbxtune, old, new, "--json", expect=1)
    assert changes(ran) == {1: ["slower", "Triton changed"], 2: ["Triton changed"]}


def test_diff_does_not_pass_a_store_that_it_cannot_read(project, nbxtune):
    store_of(project.folder / "old", entry(1))
    assert "no store at nwe" in nbxtune("diff", "old", "nwe", expect=2).err
    project.write("new/broken.json", "{")
    assert "broken.json" in nbxtune("diff", "new", "old", expect=2).err


def test_prune_drops_the_stale_and_revoked_and_nothing_else(project):
    store_of(
        project.store,
        entry(1),
        agreed(4),
        entry(2, status="stale"),
        entry(3, status="revoked", device="Other"),
    )
    project.write("store/broken.json", "{")
    project.write("store/kept by hand.json", entry(1, status="stale").dumps())
    before = files_in(project.store)
    dry = project.invoke("prune", "--dry-run")
    assert "Would drop 2 entries" in dry.out and "broken.json" in dry.err
    assert files_in(project.store) == before
    assert [each["key"]["n"] for each in project.invoke("prune", "--json").json["dropped"]] == [2, 3]
    gone = before.keys() - files_in(project.store).keys()
    assert sorted(name.split("_")[1] for name in gone) == ["n=2", "n=3"]


def test_diff_says_in_words_which_ranges_changed(project, nbxtune):
    def proven(**highest):
        proof = launching("k", {"x": "fp16 1-d contiguous"})
        ranges = {name: IntegerRange(1, high) for name, high in highest.items()}
        return [entry(1, proof=replace(proof, covers=replace(proof.covers, ranges=ranges)))]

    ran = compared(project, nbxtune, proven(a=8, b=8, c=8), proven(a=8, b=64, d=8, e=8), expect=0)
    assert "b proven from 1 to 8 -> from 1 to 64, ranges added for d e, ranges dropped for c" in ran.out
    assert "a proven" not in ran.out


def test_diff_shows_every_change_in_what_an_entry_is_served_to(project, nbxtune):
    proof = launching("k", {"x": "fp16 1-d contiguous"})
    new = [
        entry(1, proof=proof, fingerprint={"kernel": "def"}),
        entry(2, proof=proof, where=("n % 2 == 0",)),
        entry(3, proof=launching("k", {"x": "fp16 2-d contiguous"})),
        entry(4, proof=replace(proof, covers=replace(proof.covers, multiples={"m": 64}))),
        entry(5, proof=replace(proof, covers=replace(proof.covers, lookup_only="n cannot be read"))),
        entry(6, proof=replace(proof, deviation=0.0, launches=99)),
    ]
    ran = compared(project, nbxtune, [entry(n, proof=proof) for n in range(1, 7)], new, "--json", expect=0)
    assert changes(ran) == {1: ["code changed"], 2: ["limits changed"]} | {
        n: ["guards changed"] for n in (3, 4, 5)
    }
    shown = nbxtune("diff", "old", "new").out
    for words in (
        "another kernel",
        "anywhere -> n % 2 == 0",
        "x is fp16 2-d",
        '{"m": 64}',
        "only for `lookup`",
    ):
        assert words in shown
