"""The type of a pytree, its leaves by path, and where two pytrees differ."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

PyTree = Any


def tree_bytes(tree: Any) -> int:
    """The size of all leaves, which may be shapes alone."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def by_path(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def leaf_difference(
    one: Mapping[str, Any], other: Mapping[str, Any], one_place: str, other_place: str
) -> str | None:
    """The first of some named arrays that differs, in words."""
    for name in {**one, **other}:
        first, second = (
            f"{side[name].dtype}{list(side[name].shape)}" if name in side else "absent"
            for side in (one, other)
        )
        if first != second:
            return f"{name} is {first} {one_place} and {second} {other_place}"
    return None


def difference(one: Any, other: Any, one_place: str, other_place: str) -> str | None:
    """The first leaf that differs, or else how the structures do.

    >>> difference({"n": 0}, {"n": 0.5}, "here", "there")
    "['n'] is int32[] here and float32[] there"
    """
    ones, others = map(by_path, jax.eval_shape(lambda *trees: trees, one, other))
    if fault := leaf_difference(ones, others, one_place, other_place):
        return fault
    first, second = (str(jax.tree.structure(tree)) for tree in (one, other))
    return None if first == second else f" is {first} {one_place} and {second} {other_place}"


def depends_on_first(function: Callable[..., PyTree], first: PyTree, *rest: PyTree) -> list[bool]:
    """For each leaf of the result, whether operations lead to it from the first argument."""
    jaxpr = jax.make_jaxpr(function)(first, *rest).jaxpr
    reached = set(map(id, jaxpr.invars[: len(jax.tree.leaves(first))]))
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return [id(result) in reached for result in jaxpr.outvars]
