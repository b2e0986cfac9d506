"""python -m benchmarks.tradeoff FOLDER [--streams gas ett] [--out FOLDER]"""

import argparse
import sys
from pathlib import Path

from bcl_jax.cli.commands import exit_code
from benchmarks.tradeoff import cifar
from benchmarks.tradeoff.streams import CASES
from benchmarks.tradeoff.study import Study
from benchmarks.tradeoff.tables import tables


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.tradeoff")
    parser.add_argument("folder", type=Path, help="holds drift/, mnist/, banking77/ and cifar100/")
    parser.add_argument("--streams", nargs="+", choices=[*CASES, "cifar100"], default=list(CASES))
    parser.add_argument("--out", type=Path, default=Path("runs/tradeoff"), help="%(default)s")
    arguments = parser.parse_args()
    for name in arguments.streams:
        if name == "cifar100":
            cifar.run(arguments.folder, arguments.out)
            continue
        study = Study(CASES[name], arguments.folder, arguments.out / f"{name}.json")
        study.timing()
        study.validation()
        study.test()
    print(*tables(arguments.out).values(), sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(exit_code(main))
