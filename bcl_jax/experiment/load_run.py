"""A finished run from its workdir: its learner, and the balance check on it."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.files import user_path
from bcl_jax.data.dataset import fingerprint
from bcl_jax.data.streams import Stream
from bcl_jax.data.tasks import shuffled
from bcl_jax.experiment.build import config_job, load_data
from bcl_jax.experiment.config import checked, update
from bcl_jax.experiment.run import read_config_results
from bcl_jax.experiment.sweep import is_traced, swept_key
from bcl_jax.game.balance import Balance, check_balance
from bcl_jax.learning.learner import Clock
from bcl_jax.report.names import settings_text
from bcl_jax.store.identity import CHECKPOINTS
from bcl_jax.store.results import Results, RunRecord, config_of
from bcl_jax.store.snapshots import RunSpec, restored
from bcl_jax.store.workdir import Group
from bcl_jax.training.trained import Trained, train_due_twins, trained_run


def _equal(stored: object, given: object) -> bool:
    """Whether a swept value is the given one, which a command line gives as text."""
    with contextlib.suppress(ValueError):
        given = float(given) if isinstance(given, str) and type(stored) in (int, float) else given
    return given in (stored, str(stored))


def _find(results: Results, seed: int | None, settings: Mapping[str, Any]) -> RunRecord:
    settings = {swept_key(key): value for key, value in settings.items()}
    if unswept := [key for key in settings if key not in results["config"]["sweep"]]:
        raise UserError(f"That workdir does not sweep {unswept[0]}, so leave it out.")
    found = [
        run
        for run in results["runs"]
        if seed in (None, run["seed"])
        and all(_equal(run["overrides"].get(key), value) for key, value in settings.items())
    ]
    if len(found) != 1:
        offered = (found or results["runs"])[:20]
        held = [settings_text({"seed": run["seed"]} | run["overrides"]) for run in offered]
        raise UserError(
            f"{len(found)} finished runs fit. Name the seed and the swept values (on the command "
            "line, with --seed and --where) of one of: "
            f"{'; '.join(held) or 'none yet'}."
        )
    if found[0]["status"] != "ok":
        raise UserError("That run diverged, so it has no weights to use.")
    return found[0]


def load_run(
    workdir: str | os.PathLike[str],
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    data_dir: str | None = None,
    source: str | os.PathLike[str] | None = None,
) -> Trained:
    """A run of a workdir as it ended. It loads the run's data, and any code that its config names.

    Args:
        workdir: the folder of a config's runs, with its checkpoints.
        seed: the run's seed, if that is needed to tell it from the others.
        overrides: as many of the run's swept values as are needed for that, by dotted key.
        data_dir: replaces the config's `data.dir`.
        source: replaces its `data.source`, if that file or folder is now at another path.

    Returns:
        The learner, which can predict and go on learning.

    Raises:
        UserError: unless exactly one finished run fits, or if it diverged, its final checkpoint is
            gone or its data has changed.

    Examples:
        >>> import bcl_jax, tempfile
        >>> config = bcl_jax.load_config("sine:sgd,quick")
        >>> config.stream.tasks, config.model.depth, config.train.epochs = 1, 0, 1
        >>> config.figures, config.curves.every = False, 0
        >>> with tempfile.TemporaryDirectory() as workdir:
        ...     _ = bcl_jax.run_experiment(config, workdir)
        ...     trained = bcl_jax.load_run(workdir, seed=0)
        >>> trained.predict([0.5, 1.0], task=0).shape
        (2,)
    """
    trained, stream, _ = _reopen(workdir, seed, overrides or {}, data_dir, source)
    train_due_twins(trained, stream)
    return trained


def _reopen(
    workdir: str | os.PathLike[str],
    seed: int | None,
    overrides: Mapping[str, Any],
    data_dir: str | None,
    source: str | os.PathLike[str] | None = None,
) -> tuple[Trained, Stream, int]:
    """What `load_run` gives, with the stream that the run learned and its seed."""
    workdir = user_path(workdir, "the workdir")
    results = read_config_results(workdir, "Make the same call again to get its learners.")
    run = _find(results, seed, overrides)
    config = checked(config_of(results, run))
    places = {"data.dir": data_dir, "data.source": source}
    update(config, run["overrides"] | {key: str(path) for key, path in places.items() if path})
    traced = {key: value for key, value in run["overrides"].items() if is_traced(key, value)}
    fixed = {key: value for key, value in run["overrides"].items() if key not in traced}
    spec, end = RunSpec(run["seed"], traced), (len(run["scores"]), 0)
    for saved in Group(dict.fromkeys(traced, ()), fixed).checkpoints(workdir, results):
        if spec in saved.specs and saved.positions()[-1] == end:
            break
    else:
        raise UserError(f"{workdir / CHECKPOINTS} lacks that run. See checkpoint.keep_final.")
    try:
        data = load_data(config)
    except UserError as error:
        raise UserError(
            f"{error}\nA run's data is read again, and a relative path starts at the current "
            "folder. `load_run` takes a new path as source= or data_dir=."
        ) from error
    if fingerprint(*data) != results["data_sha256"]:
        raise UserError(f"{config.data.source} is no longer the data that this run learned.")
    job = config_job(config, data, spec.seed)
    states = restored(job.learner.init, saved.load().leaves)
    scores = np.array(run["scores"], float)
    return trained_run(job, spec, states, saved.specs.index(spec), scores), job.stream, spec.seed


def check_run_balance(
    workdir: str | os.PathLike[str],
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    examples: int = 512,
    steps: int = 100,
    push: float = 1.0,
    data_dir: str | None = None,
) -> Balance:
    """`check_balance` at a run's final weights, on the game that its last task played.

    Args:
        workdir: the folder of a config's runs, with its checkpoints.
        seed: the run's seed, as in `load_run`.
        overrides: its swept values, as in `load_run`.
        examples: how many of the last task's training examples are joined with as many stored ones.
        steps: the moves in each player's search, and the rounds of play.
        push: the share of |H| by which θ's push raises H.
        data_dir: replaces the config's `data.dir`.

    Returns:
        Each player's gain, H around the final weights, and the play after the push.

    Raises:
        UserError: as `load_run` does, or if the run's method does not play the game.

    Examples:
        >>> import bcl_jax
        >>> def is_balanced(workdir):
        ...     return bcl_jax.check_run_balance(workdir, seed=0).is_saddle
    """
    check_count("examples", examples, 1, 2**15)
    trained, stream, seed = _reopen(workdir, seed, overrides or {}, data_dir)
    if trained.learner.position is None:
        raise UserError("That run's method does not play the game over H. Check a run of bcl.")
    *_, task = stream.train_tasks(seed)
    order_key, key = jax.random.split(jax.random.key(0))
    batch = task.take(
        shuffled(order_key, task.size, len(task.rows))[: min(examples, int(task.size))]
    )
    clock = Clock(task.index, jnp.int32(0), jnp.int32(1))
    position = trained.learner.position(trained.state, batch, clock, key)
    cost, params, x, game, _, targets, mask, _ = position
    return check_balance(
        cost, params, x, game=game, targets=targets, mask=mask, steps=steps, push=push
    )
