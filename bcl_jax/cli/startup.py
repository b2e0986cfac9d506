"""The settings of the command line's process. Importing the library changes none."""

import atexit
import gc
import re

import jax
import platformdirs

from bcl_jax.common.errors import UserError


def use_compilation_cache() -> None:
    """Keeps compiled programs on disk, unless JAX's own settings have put the cache elsewhere."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("bcl_jax") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # A run compiles several programs of under a second, which JAX would not keep.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def collect_garbage_rarely() -> None:
    """Tracing and drawing make millions of lasting objects, which each collection would scan."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def join_hosts(cluster: str) -> None:
    """Starts `jax.distributed`, from "slurm", "tpu" or "HOST:PORT,PROCESSES,INDEX"."""
    given = re.fullmatch(r"(.+:\d+),(\d+),(\d+)", cluster)
    if given and int(given[3]) < int(given[2]):
        jax.distributed.initialize(
            given[1], int(given[2]), int(given[3]), cluster_detection_method="deactivate"
        )
    elif cluster in ("slurm", "tpu"):
        try:
            # JAX tells the kinds of TPU cluster apart by itself.
            jax.distributed.initialize(
                cluster_detection_method="slurm" if cluster == "slurm" else None
            )
        except (KeyError, ValueError) as error:
            raise UserError(
                f"This is no {cluster} job ({error}). See the scripts in launch/."
            ) from None
    else:
        raise UserError(
            f"--distributed takes slurm, tpu or HOST:PORT,PROCESSES,INDEX, not {cluster!r}. "
            "INDEX counts from 0."
        )
