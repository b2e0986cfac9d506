"""Marks on traced operations, by which a run's record learns what corrected code the run uses.

A mark is a named scope. So it changes no result, and shows through any method built on the code.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax


def corrected(name: str, applies: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Marks the operations in this block as those of a correction in docs/results.md."""
    return jax.named_scope(f"corrected:{name}") if applies else contextlib.nullcontext()


def marks_in(traced: Any) -> Iterator[str]:
    """The names that `corrected` gave in a jaxpr, its loops and calls included."""
    for equation in getattr(traced, "eqns", ()):
        yield from re.findall(r"corrected:(\w+)", str(equation.source_info.name_stack))
        for inner in jax.tree.leaves(equation.params):
            yield from marks_in(inner)
