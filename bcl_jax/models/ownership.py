"""Which weights serve one head alone, read from the traced forward pass of any model.

Each output has an owner, its head. Going backwards through the computation, an entry gets the owner
of all that it feeds, or `SHARED` if those differ. Owners are arrays that broadcast against their
value. An operation that has no rule here makes what feeds it `SHARED`, unless all of its result has
one owner. So a head's weights can be missed, but a shared weight is never taken for a head's.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

SHARED = -1

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "clamp", "pow", "integer_pow"),
    *("square", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc"),
    *("eq", "ne", "lt", "le", "gt", "ge", "select_n", "convert_element_type", "stop_gradient"),
    *("copy", "sharding_constraint"),
}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}


def _merged(owners: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    """The owners of a value that is repeated along these axes."""
    axes = tuple(axes)
    low, high = owners.min(axes, keepdims=True), owners.max(axes, keepdims=True)
    return np.where(low == high, low, SHARED)


def _compact(owners: np.ndarray) -> np.ndarray:
    """With length 1 on each axis along which nothing changes."""
    for axis in range(owners.ndim):
        if (owners == (first := owners.take([0], axis))).all():
            owners = first
    return owners


def _placed(owners: np.ndarray, sources: Sequence[int], axes: Sequence[int], rank: int) -> Any:
    """The owners of an operand of this rank, whose `axes` became the result's axes `sources`."""
    others = [axis for axis in range(owners.ndim) if axis not in sources]
    kept = _merged(owners, others).transpose([*sources, *others])
    kept = kept.reshape(kept.shape[: len(axes)] + (1,) * (rank - len(axes)))
    return np.moveaxis(kept, range(len(axes)), axes)


def _through(equation: JaxprEqn, owners: np.ndarray) -> list[np.ndarray] | None:
    """The owners of an operation's operands, from those of its one result."""
    name, params = equation.primitive.name, equation.params
    shapes: Any = [getattr(var.aval, "shape", ()) for var in (*equation.invars, *equation.outvars)]
    *shapes, result = shapes
    rank, every = len(shapes[0]), range(owners.ndim)
    if name in _ELEMENTWISE:
        return [_placed(owners, range(len(s)), range(len(s)), len(s)) for s in shapes]
    if name == "broadcast_in_dim":
        return [_placed(owners, params["broadcast_dimensions"], range(rank), rank)]
    if name == "transpose":
        return [_placed(owners, every, params["permutation"], rank)]
    if name in ("reduce_sum", "reduce_max"):
        return [np.expand_dims(owners, tuple(params["axes"]))]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return [np.broadcast_to(owners, result).reshape(shapes[0])]
    if name == "concatenate":
        ends = np.cumsum([shape[params["dimension"]] for shape in shapes])
        return np.split(np.broadcast_to(owners, result), ends[:-1], params["dimension"])
    if name == "stack":
        return list(np.moveaxis(np.broadcast_to(owners, result), params["axis"], 0))
    if name == "dot_general":
        # The result has the batch axes, and then each operand's free axes.
        summed, batch = params["dimension_numbers"]
        start, operands = len(batch[0]), []
        for shape, own_summed, own_batch in zip(shapes, summed, batch, strict=True):
            free = [axis for axis in range(len(shape)) if axis not in (*own_summed, *own_batch)]
            sources = [*range(len(own_batch)), *range(start, start + len(free))]
            operands.append(_placed(owners, sources, [*own_batch, *free], len(shape)))
            start += len(free)
        return operands
    return None


def _operand_owners(equation: JaxprEqn, results: list[Any]) -> list[Any]:
    if equation.primitive.name in _CALLS:
        inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        return input_owners(getattr(inner, "jaxpr", inner), results)
    distinct = np.unique(np.concatenate([r.ravel() for r in results if r is not None]))
    if len(distinct) > 1 and len(results) == 1 and (found := _through(equation, results[0])):
        return found
    return [distinct[0] if len(distinct) == 1 else SHARED] * len(equation.invars)


def input_owners(jaxpr: Jaxpr, outputs: Sequence[np.ndarray | None]) -> list[np.ndarray | None]:
    """The owners of each input, given those of each output. None stands for an unused value."""
    known: dict[Any, np.ndarray] = {}

    def note(variables: Sequence[Any], all_owners: Sequence[Any]) -> None:
        for var, owners in zip(variables, all_owners, strict=True):
            shape = getattr(var.aval, "shape", ())
            if owners is None or isinstance(var, Literal) or 0 in shape:
                continue
            owners = np.array(owners, ndmin=len(shape))
            owners = _merged(owners, [axis for axis, size in enumerate(shape) if size == 1])
            known[var] = _compact(np.where(known.get(var, owners) == owners, owners, SHARED))

    note(jaxpr.outvars, outputs)
    for equation in reversed(jaxpr.eqns):
        results = [known.get(var) for var in equation.outvars]
        if any(owners is not None for owners in results):
            note(equation.invars, _operand_owners(equation, results))
    return [known.get(var) for var in jaxpr.invars]
