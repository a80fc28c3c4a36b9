"""`same_bits`, `--same-bits` and `invariant`."""

import pytest

from tests.conftest import HAS_GPU
from tests.support import Project

pytestmark = pytest.mark.triton


def sums(call="sums", **fields):
    return {
        "kernel": "orders.py:sums_kernel",
        "call": f"orders.py:{call}",
        "reference": "orders.py:reference",
        "inputs": {"x": ["M", "N"]},
        "shapes": {"M": 4, "N": 100},
        "values": "declared",
        "configs": [{"ROWS": 1, "BLOCK": 128}, {"ROWS": 2, "BLOCK": 32}],
        **fields,
    }


WIDE = [{"ROWS": 1, "BLOCK": 128}]
KERNELS = {
    "same": sums(same_bits=True, values="varied"),
    "only_default": sums(same_bits=True, configs=WIDE, shapes={"M": 4, "N": 101}),
    "short": sums(same_bits=True, configs=WIDE, shapes={"M": 6, "N": 20}, key=["M"], where="BLOCK == 128"),
    "unrepeatable": sums("unrepeatable_sums", same_bits=True),
    "batched": sums("sums_by_batch", invariant="M", shapes={"M": [2, 4], "N": 90}, buckets={"M": [2, 4]}),
}
PROGRAM = """
import json, library, nbxtune, orders, torch
from nbxtune.triton_adapter.interpreter import mend_loop_bounds

# The unserved launches get no help from nbxtune, and Triton 3.6's interpreter cannot run their loop.
mend_loop_bounds()

def rows(function, x):
    return function(x).tolist(), library.launched[-1]

x, short, long = (torch.randn(6, N, device=library.DEVICE) for N in (90, 30, 64))
unserved = [rows(orders.sums, each)[0] for each in (short, long)]
with nbxtune.serve():
    batches = [rows(orders.sums_by_batch, x[:M])[0] for M in range(1, 6)]
    served = [rows(orders.sums, each) for each in (short, long)]
assert all(batch == batches[3][: len(batch)] for batch in batches[:4])
assert [values for values, _ in served] == unserved
print(json.dumps([block for _, block in served]))
"""


def interpreting(project):
    project.environment["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"
    return project


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    project = interpreting(Project(tmp_path_factory.mktemp("bits")))
    return project, project.invoke("sweep", project.campaign(**KERNELS), expect=1)


def entries(swept, kernel):
    return [entry for entry in swept[0].entries() if entry["kernel"] == f"c/{kernel}"]


def said(swept, start, kernel):
    return [line for line in swept[1].text.splitlines() if start in line and f"c/{kernel} " in line]


@pytest.mark.parametrize("kernel", ["same", "only_default"])
def test_a_config_that_adds_in_another_order_is_out_and_its_time_is_given(swept, kernel):
    ((entry,), (line,)) = entries(swept, kernel), said(swept, "[AUTOTUNE_SCREEN]", kernel)
    assert "BLOCK=128: other bits than the default config's" in line and "--same-bits" in line
    assert entry["config"]["BLOCK"] == 32 and entry["proof"]["same_bits"] and entry["timing"]["other_bits_us"]
    assert said(swept, "keeping the bits", kernel)


def test_a_default_that_does_not_repeat_its_own_bits_fails_the_key(swept):
    assert "gives other bits at each launch" in said(swept, "[AUTOTUNE_FAILED]", "unrepeatable")[0]


def test_every_winner_has_the_bits_of_the_largest_size_and_a_default_that_does_not_is_a_caveat(swept):
    found = entries(swept, "batched")
    assert [(each["config"]["BLOCK"], each["proof"]["invariant"]) for each in found] == [(32, ["M"])] * 2
    (caveat,) = said(swept, "[AUTOTUNE_CAVEAT]", "batched")
    assert "M=2. Cover every size" in caveat


def test_a_winner_is_served_only_where_it_keeps_the_bits(swept):
    ran = swept[0].python(PROGRAM)
    assert ran.json == [128, 32]
    outside, too_long = ran.lines("MISS")
    assert "other bits than `invariant` asks for" in outside and "N is 64, and was proven only" in too_long


def test_the_flag_is_recorded_for_certify_and_lasts_until_the_next_sweep(project):
    kernel = sums(configs=WIDE)
    interpreting(project).invoke("sweep", project.campaign(k=kernel), "--same-bits")
    assert "the default config's" in project.invoke("show-store", "-v").out
    (file,) = project.entry_files()
    project.edit(file, '"BLOCK": 32', '"BLOCK": 128')
    assert "other bits" in project.invoke("certify", expect=1).lines("REVOKED")[0]
    project.invoke("sweep", "c.yaml")
    assert [(each["status"], each["proof"]["same_bits"]) for each in project.entries()] == [
        ("certified", False)
    ]
    ran = project.invoke("sweep", project.campaign(k=kernel | {"same_bits": True}))
    assert "its same_bits changed" in ran.lines("STALE")[0] and not ran.lines("REVOKED")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("m", "'m' is not in the shape on line"),
        ("T", "T is not a listed size"),
        ("U", "no input depends on U"),
    ],
)
def test_invariant_names_a_listed_size(project, nbxtune, name, message):
    kernel = sums(invariant=name, shapes={"M": 4, "N": 8, "T": "2 * M", "U": 3})
    assert message in nbxtune("sweep", project.campaign(k=kernel), expect=2).err
