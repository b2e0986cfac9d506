"""Runs a config: python launch/main.py --config configs/pmnist_icl.py"""

import sys

from bcl_jax import cli

if __name__ == "__main__":
    sys.exit(cli.main(["run", *sys.argv[1:]]))
