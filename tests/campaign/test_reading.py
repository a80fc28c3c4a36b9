"""Campaigns as people write them."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from nbxtune.campaign.load import load_campaigns
from nbxtune.campaign.schema import CampaignFields
from nbxtune.model.spec import Rules, TensorInput

ROOT = Path(__file__).parents[2]
CLEAN = """\
name: c
kernels:
  k:
    call: code.py:run
    reference: package.module:Class.oracle
    inputs: {x: [M, N], scale: 0.001}
    dtype: [fp16]
    shapes: [{M: [1000], N: 64}]
    buckets: {M: pow2}
    grid: [{BLOCK: [16]}]
    where: [N % BLOCK == 0]
rules: {compile_timeout: 120, memory_limit: 42949672960}
"""
MERGED = "x-a: &a {timing: cold, dtype: fp32}\n.b: &b {timing: warm}\n" + CLEAN.replace(
    "  k:\n", "  k:\n    <<: [*a, *b]\n"
)
RESPELT = [("0.001", "1e-3"), ("1000", "1_000"), ("1000", "1e3"), ("1000", "10**3"), ("[1000]", "1000")]
RESPELT += [("[fp16]", name) for name in ("float16", "half", "FP16", "torch.float16", "[fp16, half]")]
RESPELT += [("120", "2m"), ("42949672960", "40 GiB"), ("[{BLOCK: [16]}]", "{BLOCK: 16}")]
RESPELT += [("[N % BLOCK == 0]", "N % BLOCK == 0"), ("[M, N]", "{shape: [(M), N], fill: normal}")]
RESPELT += [
    ("\n", "\r\n"),
    (": ", ":\xa0"),
    ("name", "---\nname"),
    ("\n  ", "\n\xa0\xa0"),
    ("code.py", ".\\code.py"),
]
VARIANTS = {new: CLEAN.replace(old, new).encode() for old, new in RESPELT}
VARIANTS |= {name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le")}
VARIANTS |= {"merged": MERGED.encode(), "json": json.dumps(yaml.safe_load(CLEAN), indent="\t").encode()}


def meaning(file, content):
    file.write_bytes(content)
    [(plan, keys)] = load_campaigns([file], rehearsal=False)[0].kernels
    rest = [keys, *(condition.expression for condition in plan.config_conditions)]
    return repr((plan.call.where, plan.inputs_digest, plan.configs, plan.timing, plan.rules, rest))


@pytest.mark.parametrize("variant", VARIANTS)
def test_reads_as_the_clean_file_does(write, variant):
    assert meaning(write(), VARIANTS[variant]) == meaning(write(), CLEAN.encode())


def test_code_is_found_from_any_directory(write, tmp_path, monkeypatch):
    code = tmp_path / "mes données" / "é.py"
    code.parent.mkdir()
    code.touch()
    write(file="été 1.yml", call="mes données/é.py:run")
    monkeypatch.chdir(code.parent)
    [(plan, _)] = load_campaigns([Path("../été 1.yml")], rehearsal=False)[0].kernels
    assert (plan.name, plan.call.where, plan.campaign_file) == ("été 1/k", code, tmp_path / "été 1.yml")


@pytest.mark.parametrize("name", ["../x", "[red]x", "2024"])
def test_names_stay_text(load, name):
    assert load(top=f"name: '{name}'")[0].name == f"{name}/k"


def test_scalars_and_words(load):
    _, [key] = load(
        shapes="{M: 8, N: 4, precision: ieee, flag: no, forced: \"'n'\"}",
        inputs="{x: [M, N], a: precision, b: relu, c: true, d: null, e: N**-0.5, f: 'x.shape[0]', g: -.inf}",
    )
    assert key.timed.shape == {"M": 8, "N": 4, "precision": "ieee", "flag": "no", "forced": "n"}
    assert list(key.timed.inputs.values())[1:] == ["ieee", "relu", True, None, 0.5, 8, float("-inf")]


def test_tensors(load):
    _, [key] = load(
        shapes="{M: 8, out: bfloat16}",
        inputs="{a: [], b: {shape: [M / 2, M], dtype: out, layout: transposed},"
        " c: {shape: M, dtype: long, fill: {randint: [0, M]}}}",
    )
    assert key.timed.inputs == {
        "a": TensorInput((), "fp32"),
        "b": TensorInput((4, 8), "bf16", layout="transposed"),
        "c": TensorInput((8,), "int64", "randint", (0, 8)),
    }


def test_a_function_makes_the_inputs(load):
    plan, [key] = load(inputs="code.py:make", buckets="{M: pow2}")
    assert (str(plan.make_inputs), key.timed.inputs, len(key.also_proven)) == ("code.py:make", None, 4)


def test_the_digest_follows_the_inputs_and_not_the_sizes(load):
    def digest(shapes="{M: 8, N: 2*M}", **fields):
        return load(shapes=shapes, **fields)[0].inputs_digest

    assert digest() == digest("[{M: [1, 2], N: 2 * M, K: M + 1}, {M: 3, N: (2*M), K: 0}]")
    assert len({digest(), digest("{M: 8, N: 3*M}"), digest(inputs="{x: [N, M]}")}) == 3


def test_search_falls_back_on_the_campaigns(load):
    assert load(top="search: guided")[0].search == "guided"
    assert load(top="search: guided", search="exhaustive")[0].search == "exhaustive"


def test_a_rehearsal_replaces_fields(write):
    file = write(rehearsal="{shapes: {M: 8, N: 8}, configs: {BLOCK: 4}}")
    found = [load_campaigns([file], rehearsal=mode)[0].kernels[0] for mode in (False, True)]
    assert [(plan.configs, key.timed.shape["M"]) for plan, [key] in found] == [
        (({"BLOCK": 16}, {"BLOCK": 32}), 1000),
        (({"BLOCK": 4},), 8),
    ]


@pytest.mark.parametrize(
    ("rules", "rehearsal", "expected"),
    [
        ("{}", False, Rules()),
        ("{}", True, Rules(vs_best=None, vs_oracle=None)),
        ("{slow: {vs_best: 3}}", True, Rules(vs_best=3, vs_oracle=None)),
        ("{slow: {vs_best: null}}", False, Rules(vs_best=None)),
        ("{slow: null}", False, Rules(vs_best=None, vs_oracle=None)),
        (
            "{launch_timeout: 500ms, swap: never, on_fault: continue}",
            False,
            Rules(launch_timeout_s=0.5, swap="never", on_fault="continue"),
        ),
    ],
)
def test_rules(load, rules, rehearsal, expected):
    assert load(top=f"rules: {rules}", rehearsal=rehearsal)[0].rules == expected


def test_a_file_given_twice_counts_once(write):
    file = write()
    assert (
        len(load_campaigns([file, file.parent / ".." / file.parent.name / file.name], rehearsal=False)) == 1
    )


def test_a_plan_can_be_sent_to_a_worker(load):
    loaded = load(where="[BLOCK <= N, M > 1]", buckets="{M: pow2}")
    assert pickle.loads(pickle.dumps(loaded)) == loaded


def test_the_json_schema_allows_a_lone_value_for_a_list():
    where = CampaignFields.model_json_schema()["$defs"]["KernelFields"]["properties"]["where"]
    assert {"type": "string"} in where["anyOf"]


def test_loading_does_not_import_torch():
    script = "import sys, nbxtune.campaign.load; print({'torch', 'triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "set()"


@pytest.mark.parametrize("rehearsal", [False, True])
def test_the_bundled_campaigns_load_together(rehearsal):
    files = sorted((ROOT / "campaigns").glob("*.yaml"))
    assert len(load_campaigns(files, rehearsal=rehearsal)) == len(files) > 0
