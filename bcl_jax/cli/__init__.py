"""The command line."""

from bcl_jax.cli.commands import main

__all__ = ["main"]
