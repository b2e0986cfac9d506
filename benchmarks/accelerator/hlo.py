"""What one round of a compiled program's main loop launches, moves and multiplies."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all")
_SLICES = ("gather", "dynamic-slice", "slice")
_WRITES = {"scatter": 2, "dynamic-update-slice": 1}
"""These change their first operand in place. The number is the place of what they write."""


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    def called(self, role: str) -> str:
        return re.findall(rf"{role}=%([\w.-]+)", self.attributes)[0]


Computation = dict[str, Instruction]
"""By name, in order. The last is its result."""


class Launch(NamedTuple):
    instruction: Instruction
    times: int
    bytes: int
    flops: int


def parse(text: str) -> dict[str, Computation]:
    """The computations of `Compiled.as_text()`, with the main one as "ENTRY"."""
    module: dict[str, Computation] = {}
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%([\w.-]+) \(.*\{$", line):
            current = module["ENTRY" if head[1] else head[2]] = {}
        elif own := re.match(r" +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", line):
            operands = [own[4]] if own[3] == "parameter" else re.findall(r"%([\w.-]+)", own[4])
            current[own[1]] = Instruction(own[1], own[2], own[3], operands, own[5])
    return module


def _arrays(shape: str) -> list[tuple[int, list[int]]]:
    """The bytes of an entry, and the dimensions, of each array in a shape."""
    found = re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    return [(int(bits or 8) // 8, [int(n) for n in dims.split(",") if n]) for bits, dims in found]


def size(shape: str) -> int:
    """
    >>> size("(f32[64,10]{1,0}, pred[3]{0}, bf16[])")
    2565
    """
    return sum(entry * math.prod(dims) for entry, dims in _arrays(shape))


def _read(fused: Computation, value: Instruction) -> int:
    """The bytes of `value` that a fusion reads: less than all where it only takes some rows."""
    total = 0
    for user in (own for own in fused.values() if value.name in own.operands):
        first = user.operands[0] == value.name
        if user.opcode == "bitcast":
            total += _read(fused, user)
        elif not (first and user.opcode in _WRITES):
            total += size(user.shape if first and user.opcode in _SLICES else value.shape)
    return min(total, size(value.shape))


def _written(fused: Computation, result: Instruction) -> int:
    if result.opcode in ("tuple", "bitcast"):
        return sum(_written(fused, fused[name]) for name in result.operands)
    if result.opcode in _WRITES:
        return size(fused[result.operands[_WRITES[result.opcode]]].shape)
    return size(result.shape)


def _flops(computation: Computation, own: Instruction) -> int:
    """Those of a matmul, by XLA or by cuBLAS."""
    axes = re.search(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', own.attributes)
    if not axes:
        return 0
    left = _arrays(computation[own.operands[0]].shape)[0][1]
    summed = math.prod(left[int(axis)] for axis in re.findall(r"\d+", axes[1]))
    return 2 * summed * math.prod(_arrays(own.shape)[0][1])


def _trips(loop: Instruction) -> int | None:
    known = re.search(r'known_trip_count":\{"n":"(\d+)"', loop.attributes)
    return int(known[1]) if known else None


def launches(module: dict[str, Computation], name: str, times: int = 1) -> Iterator[Launch]:
    """Those of a computation. A loop in it whose length the data decides is counted once."""
    computation = module[name]
    for own in (own for own in computation.values() if own.opcode not in _FREE):
        if own.opcode == "while":
            yield Launch(own, times, 0, 0)
            yield from launches(module, own.called("body"), times * (_trips(own) or 1))
        elif own.opcode == "call":
            yield from launches(module, own.called("to_apply"), times)
        elif own.opcode == "fusion":
            fused = module[own.called("calls")]
            read = sum(
                _read(fused, inner) for inner in fused.values() if inner.opcode == "parameter"
            )
            moved = read + _written(fused, list(fused.values())[-1])
            yield Launch(own, times, moved, sum(_flops(fused, inner) for inner in fused.values()))
        else:
            # A library call's further result is its workspace.
            result = own.shape.partition("}")[0] if own.opcode == "custom-call" else own.shape
            moved = size(result) + sum(size(computation[name].shape) for name in own.operands)
            yield Launch(own, times, moved, _flops(computation, own))


class Round(NamedTuple):
    """One round of the main loop."""

    launches: int
    loops: int
    """The main one, and those inside it."""
    condition_reads: int
    """How often the host waits for a loop's or a branch's condition, at the least."""
    bytes: int
    copied_bytes: int
    flops: int


def main_loop(text: str) -> list[Launch]:
    module = parse(text)
    (loop,) = (own for own in module["ENTRY"].values() if own.opcode == "while" and not _trips(own))
    return list(launches(module, loop.called("body")))


def one_round(text: str) -> Round:
    found = main_loop(text)
    loops = [launch for launch in found if launch.instruction.opcode == "while"]
    kernels = [launch for launch in found if launch.instruction.opcode != "while"]
    # A loop that makes one round has its condition read twice.
    reads = sum(2 * loop.times for loop in loops if not _trips(loop.instruction))
    reads += sum(own.times for own in kernels if own.instruction.opcode == "conditional")
    copies = (own for own in kernels if re.match(r"(wrapped_)?copy", own.instruction.name))
    return Round(
        launches=sum(own.times for own in kernels),
        loops=1 + len(loops),
        condition_reads=1 + reads,
        bytes=sum(own.times * own.bytes for own in kernels),
        copied_bytes=sum(own.times * own.bytes // 2 for own in copies),
        flops=sum(own.times * own.flops for own in kernels),
    )
