import pytest

from nbxtune.campaign.candidates import select
from nbxtune.model.errors import CampaignError

OWN_LIST = [{"BLOCK": 16}, {"BLOCK": 128}]


def test_grids_and_configs_add_up_without_repeats(load):
    plan, _ = load(
        grid="[{A: [1, 2], B: no}, {'A,C': [[1, 2]]}]", configs="[{B: no, A: 1}, {A: true, B: no}]"
    )
    assert repr(plan.configs) == repr(
        ({"A": 1, "B": "no"}, {"A": 2, "B": "no"}, {"A": 1, "C": 2}, {"A": True, "B": "no"})
    )
    assert {name: source.line for name, source in plan.parameter_sources.items()} == {"A": 3, "B": 3, "C": 3}


def test_a_condition_passes_over_configs_that_lack_its_parameter(load):
    plan, _ = load(grid="[{A: [1, 128]}, {B: 128}]", where="A <= N")
    assert select(plan, {"N": 64}, plan.configs) == [{"A": 1}, {"B": 128}]


def test_a_condition_may_name_the_dtype(load):
    plan, _ = load(where="BLOCK == 16 or dtype == 'half'")
    assert [len(select(plan, {}, plan.configs, dtype=dtype)) for dtype in ("fp16", "fp32")] == [2, 1]


def test_a_condition_may_name_a_declared_inputs_dimension(load):
    inputs = "{x: [M, N // 4], half: 'x.shape[1] // 2', y: [half, 3]}"
    where = "['BLOCK <= x.shape[-1]', 'x.shape[0] > y.shape[0] * y.shape[1]']"
    plan, [key] = load(inputs=inputs, shapes="{M: [24, 25], N: 64}", where=where)
    assert key.timed.shape["M"] == 25 and select(plan, key.timed.shape, plan.configs) == [{"BLOCK": 16}]


def test_the_kernels_own_list_is_filtered(load):
    plan, [key] = load(kernel="code.py:kernel", grid=None, where="[BLOCK <= N, M > 1]")
    assert (plan.configs, len(plan.shape_conditions)) == (None, 1)
    assert select(plan, key.timed.shape, OWN_LIST) == [{"BLOCK": 16}]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("BLOK > 1", "Did you mean 'BLOCK'"),
        ("BLOCK > M", "leaves no config"),
        ("M % (BLOCK - 16)", "by zero"),
    ],
)
def test_mistakes_against_the_kernels_own_list(load, where, message):
    plan, [key] = load(where=where, kernel="code.py:kernel", grid=None)
    with pytest.raises(CampaignError, match=rf"c\.yaml:3: .*{message}"):
        select(plan, key.timed.shape, OWN_LIST)
