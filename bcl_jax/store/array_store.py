"""Named arrays as one orbax checkpoint, which a process writes with no help from the others."""

import contextlib
import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from bcl_jax.common.buckets import in_bucket
from bcl_jax.common.files import copy_tree


class _OwnArrays(ocp.type_handlers.NumpyHandler):
    """Orbax takes a NumPy array to be the same in all processes, and writes it in the first alone.

    It also starts on all arrays at once, and after one error each other one prints a traceback.
    """

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        with tensorstore.Transaction(atomic=True) as transaction:
            for value, info in zip(values, infos, strict=True):
                spec = ocp.type_handlers.get_json_tspec_write(
                    info, True, value.shape, value.shape, value.dtype, process_index=0
                )
                opened = tensorstore.open(
                    spec, create=True, context=info.ts_context, transaction=transaction
                )
                opened.result().write(value, can_reference_source_data_indefinitely=True).result()
        return []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> Any:
        read = super().deserialize
        return [(await read([info]))[0] for info in infos]


def _checkpointer() -> ocp.Checkpointer:
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(own, {own}, "bcl_jax")
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _OwnArrays()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but orbax warns without it.
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False,  # Weights hardly compress.
        multiprocessing_options=alone,
        type_handler_registry=registry,
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@contextlib.contextmanager
def local_path(store: Path, write: bool = False) -> Iterator[Path]:
    """A store under a name that orbax takes: its own, a link, or a copy of what is in a bucket.

    Orbax reads a path as a glob pattern, and TensorStore as a URL.
    """
    with tempfile.TemporaryDirectory() as scratch:
        if in_bucket(store):
            copy = Path(scratch, store.name)
            if not write:
                copy_tree(store, copy)
            yield copy
            if write:
                copy_tree(copy, store)
            return
        folder = store.absolute().parent
        if write:
            folder.mkdir(parents=True, exist_ok=True)
        if all(re.fullmatch(r"(?!.*__lock)[\w .,=+@~()-]+", part) for part in folder.parts[1:]):
            yield folder / store.name
        else:
            (link := Path(scratch, "link")).symlink_to(folder, target_is_directory=True)
            yield link / store.name


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Each of orbax's threads logs a traceback for an error that it then raises anyway."""
    logger, no_errors = logging.getLogger("absl"), lambda record: record.levelno < logging.ERROR
    logger.addFilter(no_errors)
    try:
        yield
    finally:
        logger.removeFilter(no_errors)


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """`path` is a `local_path`. No array may be empty."""
    with _without_tracebacks():
        try:
            _checkpointer().save(path, arrays)
        except ValueError as error:  # As TensorStore reports a full disk.
            raise OSError(str(error)) from error


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with _without_tracebacks():
        return _checkpointer().restore(path)
