"""Runs a config: python launch/main.py --config configs/pmnist_icl.py"""

import sys

from bcl_jax_command import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
