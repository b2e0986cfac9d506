"""Adds points to a workdir's curves.csv and TensorBoard events as runs train."""

import dataclasses
import io
import time
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from bcl_jax.common.curves import FILENAME, RunKey, header, rows_of, run_key
from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.files import append_bytes, csv_bytes, digest, slug, write_bytes
from bcl_jax.common.results import RunRecord
from bcl_jax.training.curves import Curves, Watch
from bcl_jax.training.job import RunSpec

EVENTS = "events.out.tfevents.bcl_jax"
_Row = tuple[int, int, int, str, int | str, Any]


def make_watch(config: ConfigDict) -> Watch | None:
    """What the config's `curves` section asks for."""
    check_count("curves.every", config.curves.every, 0)
    check_count("curves.examples", config.curves.examples, 1, 100_000)
    if config.curves.tensorboard and find_spec("tensorboard") is None:
        raise UserError('curves.tensorboard needs the extra: pip install ".[tensorboard]".')
    return Watch(config.curves.every, config.curves.examples) if config.curves.every else None


def _rows(points: Mapping[str, np.ndarray], metrics: Sequence[str]) -> Iterator[_Row]:
    values = dict(points)
    places = (values.pop(name).tolist() for name in ("task", "step", "total_step"))
    scores = values.pop("scores")
    for index, (task, step, total) in enumerate(zip(*places, strict=True)):
        for name in sorted(values):
            yield task + 1, step, total, name, "", values[name][index]
        for tested, score in enumerate(scores[index]):
            yield task + 1, step, total, metrics[tested], tested + 1, score


def _events(rows: Sequence[_Row]) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    events: dict[int, Any] = {}
    for _, _, total, metric, tested, value in rows:
        event = events.setdefault(total, Event(step=total, wall_time=time.time()))
        event.summary.value.add(tag=metric + f"/task_{tested}" * bool(tested), simple_value=value)
    writer = RecordWriter(content := io.BytesIO())
    for event in events.values():
        writer.write(event.SerializeToString())
    return content.getvalue()


@dataclasses.dataclass(frozen=True)
class CurveLog:
    """Checkpoints hold an unfinished run's points, so the files can drop them and start over."""

    workdir: Path
    config: ConfigDict

    def _events_path(self, key: RunKey) -> Path:
        words = [*key[:-1], f"seed{key[-1]}", *[digest(key)] * (len(key) > 1)]
        return self.workdir / "tensorboard" / "-".join(slug(word, 24) for word in words) / EVENTS

    def keep(self, finished: Sequence[RunRecord]) -> None:
        """Drops all points but those of finished runs."""
        keys = [run_key(self.config.sweep, run["overrides"], run["seed"]) for run in finished]
        rows = [(*key, *row) for key, row in rows_of(self.workdir, self.config.sweep, keys)]
        if rows or self.config.curves.every or (self.workdir / FILENAME).exists():
            write_bytes(self.workdir / FILENAME, csv_bytes([header(self.config.sweep), *rows]))
        kept = set(map(self._events_path, keys))
        for path in set(self.workdir.glob(f"tensorboard/*/{EVENTS}")) - kept:
            path.unlink()

    def add(
        self,
        overrides: Mapping[str, Any],
        metrics: Sequence[str],
        specs: Sequence[RunSpec],
        curves: Curves,
    ) -> None:
        """Appends points of the runs of one group."""
        split = "validation" if self.config.validation.fraction else "test"
        names = [f"{split}_{metric}" for metric in metrics]
        for index, spec in enumerate(specs):
            key = run_key(self.config.sweep, {**overrides, **spec.settings}, spec.seed)
            rows = list(_rows({name: v[index] for name, v in curves.points.items()}, names))
            append_bytes(self.workdir / FILENAME, csv_bytes((*key, *row) for row in rows))
            if self.config.curves.tensorboard:
                append_bytes(self._events_path(key), _events(rows))
