"""python -m benchmarks.speed [--networks MLP400] [--methods bcl gem] [--no-full-run]"""

import argparse

from benchmarks.speed.cases import CONFIGS, METHODS

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.speed")
    parser.add_argument("--networks", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--no-full-run", action="store_true", help="which needs all of MNIST")
    arguments = parser.parse_args()
    # Only now, so that --help needs no PyTorch.
    from benchmarks.speed.measure import measure

    measure(arguments.networks, arguments.methods, full_run=not arguments.no_full_run)
