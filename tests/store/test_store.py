import json
import multiprocessing
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbxtune
from nbxtune.devices.discovery import device_name, triton_version
from nbxtune.model.keys import Bucket, Key
from nbxtune.store.entry import Entry, Measurement, Proof, SearchRecord
from nbxtune.store.store import Store

seeded = settings(max_examples=60)
values = st.one_of(
    st.integers(), st.floats(allow_nan=False, allow_infinity=False), st.text(), st.booleans(), st.none()
)
buckets = st.builds(lambda low, width: Bucket(low, low + width), st.integers(0, 40), st.integers(0, 12))


def entry_for(key, **changes):
    proof = Proof("reference", 1e-4, 4e-3, ({"n": 1},))
    entry = Entry(
        key, device_name(), triton_version(), {"B": 1}, "certified", 9.5, Measurement("cold"), proof,
        SearchRecord("exhaustive"), {"kernel": "abc"}, "../c.yaml",
    )  # fmt: skip
    return replace(entry, **changes)


def put(store, entry):
    store.update(entry.device, entry.triton, entry.key, lambda _: entry)


@seeded
@given(
    st.text(min_size=1),
    st.dictionaries(st.text(), values | buckets, max_size=4),
    st.dictionaries(st.text(), values),
)
def test_any_entry_comes_back_as_it_went_in_and_stays_inside_the_store(tmp_path_factory, name, parts, config):
    store = Store(tmp_path_factory.mktemp("store"))
    entry = entry_for(Key(f"{name}/{name}", "fp16", tuple(parts.items())), config=config)
    put(store, entry)
    assert store.list().entries == [entry]
    reordered = replace(entry.key, parts=entry.key.parts[::-1])
    assert store.read(entry.device, entry.triton, reordered) == entry


@seeded
@given(st.lists(st.tuples(buckets, buckets), max_size=8))
def test_no_two_served_entries_overlap_and_the_newest_is_served(tmp_path_factory, boxes):
    store = Store(tmp_path_factory.mktemp("store"))
    for m, n in boxes:
        put(store, entry_for(Key("c/k", "fp16", (("M", m), ("N", n)))))
    served = [dict(entry.key.parts) for entry in store.list().entries if entry.is_served]
    cells = [
        (m, n)
        for s in served
        for m in range(s["M"].low, s["M"].high + 1)
        for n in range(s["N"].low, s["N"].high + 1)
    ]
    assert len(cells) == len(set(cells))
    assert not boxes or dict(zip("MN", boxes[-1], strict=True)) in served


@seeded
@given(st.data())
def test_a_field_of_the_wrong_kind_makes_an_entry_unreadable_and_nothing_worse(data):
    document = json.loads(entry_for(Key("c/k", "fp16", (("n", 1),))).dumps())
    document[data.draw(st.sampled_from(sorted(document)))] = data.draw(st.sampled_from([[[]], {"x": [{}]}]))
    with pytest.raises(ValueError):
        Entry.loads(json.dumps(document))


def _write_many(root, writer):
    store, shared = Store(root), Key("c/k", "fp16", (("n", -1),))
    for number in range(20):
        put(store, entry_for(Key("c/k", "fp16", (("n", 100 * writer + number),))))
        store.update(
            device_name(), triton_version(), shared,
            lambda now: entry_for(shared, time_us=now.time_us + 1 if now else 1),
        )  # fmt: skip


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_writers_lose_nothing_and_a_reader_sees_no_half_entry(tmp_path):
    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=_write_many, args=(tmp_path, writer)) for writer in range(8)]
    device_name()
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert Store(tmp_path).list().unreadable == []
    entries = Store(tmp_path).list().entries
    assert len(entries) == 161 and max(entry.time_us for entry in entries) == 160


@pytest.fixture
def no_settings(monkeypatch, tmp_path):
    for name in ("NBXTUNE_STORE", "NEUROBRIX_AUTOTUNE_CERTIFIED_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield
    nbxtune.set_store(None)
    nbxtune.set_miss_explainer(None)


def test_the_store_is_found_in_the_documented_order(no_settings, monkeypatch, tmp_path):
    assert nbxtune.directory() == tmp_path / "cache" / "nbxtune" / "store"
    (tmp_path / "project" / "deep").mkdir(parents=True)
    (tmp_path / "project" / "pyproject.toml").write_text('[tool.nbxtune]\nstore = "tuned"\n')
    monkeypatch.chdir(tmp_path / "project" / "deep")
    assert nbxtune.directory() == tmp_path / "project" / "tuned"
    answers = iter([tmp_path / "first", tmp_path / "second"])
    nbxtune.set_store(lambda: next(answers))
    assert (nbxtune.directory(), nbxtune.directory()) == (tmp_path / "first", tmp_path / "second")
    monkeypatch.setenv("NEUROBRIX_AUTOTUNE_CERTIFIED_DIR", str(tmp_path / "certified"))
    assert nbxtune.directory() == tmp_path / "certified" / "nbxtune"
    monkeypatch.setenv("NBXTUNE_STORE", str(tmp_path / "named"))
    assert nbxtune.directory() == tmp_path / "named"


def test_lookup_serves_only_this_devices_certified_entry_for_that_very_size(no_settings):
    store = Store(nbxtune.directory())
    for low, changes in (
        (1, {}),
        (11, {"status": "stale"}),
        (21, {"device": "Other"}),
        (31, {"triton": "1"}),
    ):
        put(store, entry_for(Key("c/k", "fp16", (("n", Bucket(low, low + 9)),)), **changes))
    served = [n for n in range(45) if nbxtune.lookup("c/k", dtype="torch.float16", n=n, default=None)]
    assert served == list(range(1, 11))
    assert nbxtune.lookup("c/k", dtype="fp32", n=1, default=None) is None
    nbxtune.lookup("c/k", n=25, device="Other").clear()
    assert nbxtune.lookup("c/k", n=25, device="Other") == {"B": 1}
    with pytest.raises(nbxtune.KeyNotCertified, match="Did you mean 'c/k'"):
        nbxtune.lookup("c/kk", n=1)


def test_the_miss_explainer_is_checked_and_cannot_hide_a_miss(no_settings):
    with pytest.raises(TypeError):
        nbxtune.set_miss_explainer("text")
    nbxtune.set_miss_explainer(broken := lambda kernel, key, memory_gb: 1 / 0)
    assert nbxtune.miss_explainer() is broken
    with pytest.raises(nbxtune.KeyNotCertified, match="ZeroDivisionError"):
        nbxtune.lookup("c/k", n=1)
