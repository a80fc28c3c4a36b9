"""Which keys a campaign lists, and at which sizes each is timed and proven."""

import pytest

from nbxtune.campaign.load import load_key
from nbxtune.model.keys import Bucket, Key


def sizes(key, *names):
    return [tuple(problem.shape[name] for name in names) for problem in (key.timed, *key.also_proven)]


def test_lists_multiply_rows_add_and_grouped_names_vary_together(load):
    _, keys = load(
        shapes='[{"M, N": [[1, 2], [3, 4]], K: [5, 2*M]}, {"M,N": [7, 8], K: 9}]', dtype="[fp16, bf16]"
    )
    expected = ["M=1 N=2 K=5", "M=1 N=2 K=2", "M=3 N=4 K=5", "M=3 N=4 K=6", "M=7 N=8 K=9"]
    assert [str(each.key) for each in keys] == [
        f"c/k {d} {text}" for d in ("fp16", "bf16") for text in expected
    ]


def test_a_key_is_timed_at_its_largest_size_and_proven_across_its_bucket(load):
    _, [key] = load(shapes="[{M: [600, 1000], N: 64}, {N: 64, M: 700}]", buckets="{M: pow2}")
    assert key.key.parts == (("M", Bucket(513, 1024)), ("N", 64))
    assert sizes(key, "M") == [(1000,), (513,), (1024,), (829,), (1008,), (700,), (600,)]


def test_ragged_sizes_are_odd_and_differ_between_names(load):
    _, keys = load(shapes="{M: {from: 16, to: 4096}, N: M}", buckets="{M: pow2, N: pow2}")
    for key in keys:
        _, _, (rows, columns), few_rows, few_columns, *_ = sizes(key, "M", "N")
        low, high = key.key.parts[0][1]
        assert (few_rows, few_columns) == ((low, high), (high, low))
        assert rows % 2 == columns % 2 == 1 and rows != columns
        assert all(key.key.holds(problem.shape) for problem in key.also_proven)


def test_a_bucket_of_one_size_needs_no_other_proof(load):
    _, keys = load(shapes="{M: [0, 1], N: 4}", buckets="{M: pow2}")
    assert [sizes(key, "M") for key in keys] == [[(0,)], [(1,)]]


def test_a_name_that_follows_a_bucketed_one_leaves_the_key_and_is_recomputed(load):
    _, [key] = load(shapes="{N: K + 1, K: 2 * M, M: 8}", buckets="{M: pow2}", inputs="{x: [N]}")
    assert key.key.sizes == "M=5..8"
    assert [problem.inputs["x"].shape for problem in key.also_proven] == [(11,), (15,)]


def test_a_derived_name_that_is_constant_in_the_bucket_may_be_in_the_key(load):
    _, [key] = load(shapes="{M: 7, N: next_pow2(M)}", buckets="{M: pow2}", key="[M, N]")
    assert key.key.sizes == "M=5..8 N=8"


def test_shapes_that_differ_outside_the_key_are_proven(load):
    plan, [key] = load(shapes="{M: [3, 4], N: [8, 16]}", buckets="{M: pow2}", key="{M: 'x.shape[0]'}")
    assert plan.key_readers == {"M": "x.shape[0]"}
    assert sizes(key, "M", "N") == [(4, 16), (3, 16), (4, 8), (3, 8)]


@pytest.mark.parametrize(
    ("rule", "where", "tops"),
    [
        ("pow2", "[]", [4, 8, 16, 20]),
        ("{step: 8}", "[]", [8, 16, 20]),
        ("[5, 50]", "[]", [5, 20]),
        ("pow2", "M % 6 == 0", [6, 12, 18]),
    ],
)
def test_a_range_gives_each_buckets_highest_legal_size(load, rule, where, tops):
    _, keys = load(shapes="{M: {from: 3, to: 20}, N: 1}", buckets=f"{{M: {rule}}}", where=where)
    assert [key.timed.shape["M"] for key in keys] == tops


@pytest.mark.parametrize(
    ("where", "size", "lowest", "highest"),
    [
        ("M % 128 == 0", 2**16 + 512, 2**16 + 128, 2**17),
        ("M % 10000 == 0", 100_000, 70_000, 130_000),
        ("M <= 100001", 70_000, 2**16 + 1, 100_001),
        ("M % 2**16 == 0", 3 * 2**28, 2**29 + 2**16, 2**30),
        ("M * N < 6400000 and M % 128 == 0", 2**16 + 512, 2**16 + 128, 99_968),
    ],
)
def test_proof_sizes_move_to_the_nearest_legal_ones(load, where, size, lowest, highest):
    plan, [key] = load(shapes=f"{{M: {size}, N: 64}}", buckets="{M: pow2}", where=where)
    assert sizes(key, "M")[1:3] == [(lowest,), (highest,)]
    assert all(plan.shape_conditions[0].expression.evaluate(each.shape) for each in key.also_proven)


@pytest.mark.parametrize(("where", "columns", "lowest"), [("M == N", 1000, 513), ("N == 2 * M", 2000, 1026)])
def test_names_tied_by_a_condition_move_together(load, where, columns, lowest):
    _, [key] = load(shapes=f"{{M: 1000, N: {columns}}}", buckets="{M: pow2, N: pow2}", where=where)
    assert sizes(key, "M", "N")[1] == (513, lowest)
    assert len(key.also_proven) == 4


def test_ranges_under_a_size_cap_keep_exactly_the_buckets_with_a_legal_size(load):
    shapes = "{M: {from: 1, to: 2**24}, N: {from: 1, to: 2**24}}"
    _, keys = load(shapes=shapes, buckets="{M: pow2, N: pow2}", where="M * N <= 2**30")
    lows = [1, *(2**power + 1 for power in range(24))]
    assert len(keys) == sum(rows * columns <= 2**30 for rows in lows for columns in lows)
    assert all(rows * columns <= 2**30 for key in keys for rows, columns in sizes(key, "M", "N"))


def test_only_shape_conditions_drop_shapes_and_move_proofs(load):
    _, [key] = load(shapes="{M: 64, N: [1, 2]}", buckets="{M: pow2}", where="[N > 1, M % BLOCK == 0]")
    assert sizes(key, "M", "N")[:2] == [(64, 2), (33, 2)]


def test_stored_conditions_have_derived_names_written_out(load):
    plan, _ = load(shapes="{M: 64, N: M + G, G: 4}", buckets="{M: pow2}", key="M", where="N * 2 % G == 0")
    assert plan.shape_conditions[0].expression.text == "(M + G) * 2 % G == 0"


STORED = Key("c/k", "fp16", (("M", Bucket(5, 8)),))


def test_a_stored_key_is_planned_though_no_longer_listed(write):
    file = write(shapes="{M: 1000, N: 2 * M}", buckets="{M: fine}")
    plan, key = load_key(file, "c/k", STORED, {"M": 6, "N": 12}, rehearsal=False)
    assert (plan.name, key.key, key.timed.inputs["x"].dtype) == ("c/k", STORED, "fp16")
    assert sizes(key, "M", "N") == [(6, 12), (5, 10), (8, 16), (7, 14)]


def test_a_listed_key_is_planned_as_in_a_sweep(load, write):
    fields = {"shapes": "{M: 7, N: [1, 2]}", "buckets": "{M: pow2}", "key": "M"}
    plan, [key] = load(**fields)
    assert load_key(write(**fields), "c/k", key.key, key.timed.shape, rehearsal=False) == (plan, key)


@pytest.mark.parametrize(
    "fields",
    [
        {"top": "name: other"},
        {"inputs": "{x: [M, K]}", "shapes": "{M: 1, K: 1}"},
        {"inputs": "{x: [N]}"},
        {"where": "M > 8"},
    ],
)
def test_a_stored_key_that_an_edit_made_unprovable(write, fields):
    shape = {"M": 6, "N": 12}
    assert load_key(write(), "c/k", STORED, shape, rehearsal=False) is not None
    assert load_key(write(**fields), "c/k", STORED, shape, rehearsal=False) is None
