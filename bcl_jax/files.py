"""Writing that leaves a file whole: the old one or the new."""

import json
import os
from pathlib import Path

from bcl_jax.errors import StorageError


def write_json(path: Path, value: object) -> None:
    """Writes strict JSON atomically. The workdir's lock keeps other writers away."""
    text, partial = json.dumps(value, allow_nan=False), path.with_name(f".{path.name}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8") as file:
            print(text, file=file, flush=True)
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise StorageError.writing(path, error) from error
