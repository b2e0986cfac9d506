"""Says where two pytrees differ in their shapes or types."""

from typing import Any

import jax


def _layout(tree: Any) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(jax.eval_shape(lambda tree: tree, tree))
    return {jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves}


def difference(one: Any, other: Any, one_place: str, other_place: str) -> str | None:
    """The first leaf that differs, in words.

    >>> difference({"n": 0}, {"n": 0.5}, "here", "there")
    "['n'] is int32[] here and float32[] there"
    """
    ones, others = _layout(one), _layout(other)
    for name in ones | others:
        first, second = ones.get(name, "absent"), others.get(name, "absent")
        if first != second:
            return f"{name} is {first} {one_place} and {second} {other_place}"
    first, second = (str(jax.tree.structure(tree)) for tree in (one, other))
    return None if first == second else f" is {first} {one_place} and {second} {other_place}"
