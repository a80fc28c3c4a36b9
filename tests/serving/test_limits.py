"""What a proof says nothing about is not served: the host's own values, and sizes that `where` rules out."""

import json

import pytest

pytestmark = pytest.mark.triton

HOST_CODE = """
import library, torch, triton

def scale(x, block=16):
    out, programs = torch.zeros_like(x), triton.cdiv(x.numel(), block)

    def grid(meta):
        library.launched.append(meta["BLOCK"])
        return (programs,)

    library.scale_kernel[grid](x, out, x.numel(), False, block)
    return out

def scale_flat(x):
    return scale(x.flatten()).view_as(x)
"""
LAUNCHES = """
import host, json, library, nbxtune, torch

def block(shape, *options):
    x = torch.randn(shape, device=library.DEVICE)
    assert torch.equal(host.{function}(x, *options), 2 * x)
    return library.launched[-1]

nbxtune.serve()
print(json.dumps([block(*launch) for launch in {launches}]))
"""


@pytest.fixture
def project(project):
    project.write("host.py", HOST_CODE)
    return project


def campaign(project, function="scale", **fields):
    kernel = {
        "kernel": "library.py:scale_kernel",
        "call": f"host.py:{function}",
        "reference": "library.py:scaled",
        "inputs": {"x": ["rows", 32]},
        "shapes": {"rows": 8},
        "grid": {"BLOCK": 32},
        "default": {"BLOCK": 32},
    }
    return project.campaign(k=kernel | fields)


def serve(project, *launches, function="scale"):
    ran = project.python(LAUNCHES.format(function=function, launches=launches))
    return json.loads(ran.out), ran.lines("MISS")


def test_a_grid_that_the_host_sized_for_another_tile_is_not_served(project):
    project.run("sweep", campaign(project))
    blocks, (miss,) = serve(project, [(8, 32)], [(8, 32), 32], [(8, 32), 128])
    assert blocks == [32, 32, 128]
    assert "launched with BLOCK=128, and was proven only in place of BLOCK=16" in miss


def test_where_limits_a_name_that_is_outside_the_key(project):
    fields = {"inputs": {"x": ["rows", "width"]}, "shapes": {"rows": 8, "width": 32}, "key": ["width"]}
    project.run("sweep", campaign(project, where="rows % 4 == 0", **fields))
    blocks, (miss,) = serve(project, [(12, 32)], [(6, 32)])
    assert blocks == [32, 16] and "proven only where rows % 4 == 0" in miss
    asked = "import nbxtune; print([nbxtune.lookup('c/k', width=32, rows=r, default=None) for r in (12, 6)])"
    assert project.python(asked).out.strip() == "[{'BLOCK': 32}, None]"


def test_a_limit_that_cannot_be_checked_is_a_miss(project):
    fields = {"shapes": {"rows": 8, "count": 256}, "key": ["count"], "where": "rows > 1"}
    project.run("sweep", campaign(project, "scale_flat", **fields))
    blocks, (miss,) = serve(project, [(8, 32)], function="scale_flat")
    assert blocks == [16] and "rows cannot be read from a launch. Add it to `key`" in miss


def test_a_where_that_is_added_later_limits_the_entries_that_are_there(project):
    fields = {"shapes": {"rows": [4, 8, 16]}, "buckets": {"rows": "pow2"}}
    project.run("sweep", campaign(project, **fields))
    narrowed = campaign(project, where=["rows <= 8", "rows != 7"], **fields)
    (stale,) = project.run("sweep", narrowed, "--only", "rows=4").lines("STALE")
    assert "`rows <= 8` rules out its timed size" in stale
    blocks, _ = serve(project, [(6, 32)], [(7, 32)], [(16, 32)])
    assert blocks == [32, 16, 16]
