"""The entry point of `bcl-jax`. It stands outside the package so that it runs before JAX loads."""

import contextlib
import os
import signal
from collections.abc import Sequence


def _leave(number: int, frame: object) -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"Interrupted.\n")
    os._exit(128 + number)


def main(argv: Sequence[str] | None = None) -> int:
    """`bcl_jax.cli.main`, which a Ctrl-C ends at once unless a workdir is open."""
    # Imports and JAX's garbage-collection hook can swallow a KeyboardInterrupt.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _leave)
    from bcl_jax import cli

    return cli.main(argv)
