"""The accelerator benchmark counts what a program does. Nothing here is timed, or needs a GPU."""

import json

import numpy as np
import pytest

from benchmarks.accelerator import bounds, hlo, on_gpu

PROGRAM = """
%take (table: f32[1000,8], rows: s32[4,1]) -> f32[4,8] {
  %table = f32[1000,8]{1,0} parameter(0)
  %rows = s32[4,1]{1,0} parameter(1)
  ROOT %taken = f32[4,8]{1,0} gather(%table, %rows), offset_dims={1}
}
%multiply (a: f32[4,8], b: f32[8,8]) -> f32[4,8] {
  %a = f32[4,8]{1,0} parameter(0)
  %b = f32[8,8]{1,0} parameter(1)
  ROOT %c = f32[4,8]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
%put (all: f32[1000,8], new: f32[1,8], at: s32[]) -> f32[1000,8] {
  %all = f32[1000,8]{1,0} parameter(0)
  %new = f32[1,8]{1,0} parameter(1)
  %at = s32[] parameter(2)
  ROOT %done = f32[1000,8]{1,0} dynamic-update-slice(%all, %new, %at, %at)
}
%inner (p: f32[4,8]) -> f32[4,8] {
  %p = f32[4,8]{1,0} parameter(0)
  ROOT %gemm = f32[4,8]{1,0} fusion(%p, %w), kind=kCustom, calls=%multiply
}
%search (q: f32[8,8]) -> f32[8,8] {
  %q = f32[8,8]{1,0} parameter(0)
  ROOT %copy.1 = f32[8,8]{1,0} copy(%q)
}
%step (s: (f32[1000,8], s32[])) -> (f32[1000,8], s32[]) {
  %s = (f32[1000,8]{1,0}, /*index=1*/s32[]) parameter(0)
  %x = f32[4,8]{1,0} fusion(%t, %r), kind=kLoop, calls=%take
  %y = f32[4,8]{1,0} while(%x), body=%inner, backend_config={"known_trip_count":{"n":"3"}}
  %z = f32[8,8]{1,0} while(%w), condition=%more, body=%search
  ROOT %u = f32[1000,8]{1,0} fusion(%t, %n, %i), kind=kLoop, calls=%put
}
ENTRY %main (m: f32[1000,8]) -> f32[1000,8] {
  ROOT %loop = (f32[1000,8]{1,0}, s32[]) while(%m), condition=%more, body=%step
}
"""


def test_a_round_of_a_program_that_was_counted_by_hand():
    gather, matmul, copy, update = 128 + 16 + 128, 128 + 256 + 128, 2 * 256, 32 + 4 + 32
    assert hlo.one_round(PROGRAM) == hlo.Round(
        launches=1 + 3 + 1 + 1,
        loops=3,
        condition_reads=1 + 2,
        bytes=gather + 3 * matmul + copy + update,
        copied_bytes=256,
        flops=3 * 2 * 4 * 8 * 8,
    )


def test_the_floors_of_two_layers():
    first, second = 4 * 3, 3 * 2
    activations = (2 * 20 + 2 * 10 + 20 + 20) * (4 + 3) + (2 * 20 + 2 * 10 + 2 * 20 + 20) * (3 + 2)
    by_matmul = activations + (6 + 7) * first + (7 + 7) * second
    assert bounds.plus_floors([4, 3, 2], 10) == (4 * by_matmul, 4 * (11 * first + 12 * second))


@pytest.mark.integration
def test_the_gpus_part_on_any_device(tmp_path):
    sweeps = [("sine:sgd,quick", 2), ("no_such_config", 1)]
    assert on_gpu.main(["naive_rehearsal"], tmp_path / "out.json", sweeps) == 1
    report = json.loads((tmp_path / "out.json").read_bytes())
    assert report["disagreement"]["naive_rehearsal"] < on_gpu.TOLERANCE
    assert [sweep["status"] for sweep in report["sweeps"]] == ["ok", "exit code 2"]
    assert on_gpu.time_sweep(*sweeps[0], tmp_path, deadline=0)["status"] == "out of time"


def test_a_method_that_disagrees_or_diverges_fails_the_check(tmp_path, monkeypatch):
    moves = iter([[1.0], [1.0], [1.01], [1.0], [np.nan], [1.0]])
    monkeypatch.setattr(on_gpu, "first_updates", lambda *_: lambda: np.array(next(moves)))
    assert on_gpu.main(["er", "si", "gem"], tmp_path / "out.json", []) == 1
    assert json.loads((tmp_path / "out.json").read_bytes())["failed"] == ["si", "gem"]


@pytest.mark.parametrize("limit", ["TRACE_SECONDS", "SECONDS"])
def test_a_check_that_had_time_for_no_method_fails(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(on_gpu, "first_updates", lambda *_: lambda: np.ones(1))
    monkeypatch.setattr(on_gpu, limit, -1.0)
    assert on_gpu.main(["er"], tmp_path / "out.json", []) == 1
    assert json.loads((tmp_path / "out.json").read_bytes())["not_checked"] == ["er"]
