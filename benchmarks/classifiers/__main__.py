"""python -m benchmarks.classifiers FOLDER STUDY [--seeds 0 1 2] [--out FILE]"""

import argparse
import json
import sys
from pathlib import Path

from bcl_jax.cli.commands import exit_code
from bcl_jax.common.files import write_json
from benchmarks.classifiers.estimators import calls, estimators
from benchmarks.classifiers.intents import intents
from benchmarks.classifiers.tables import Record, tables

STUDIES = {"intents": intents, "estimators": estimators, "calls": calls}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.classifiers")
    parser.add_argument("folder", type=Path, help="holds drift/ and banking77/")
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/classifiers.json"))
    arguments = parser.parse_args()
    record: Record = json.loads(arguments.out.read_bytes()) if arguments.out.exists() else {}
    for seed in arguments.seeds:
        for table, row, figures in STUDIES[arguments.study](arguments.folder, seed):
            cells = record.setdefault(table, {}).setdefault(row, {})
            for column, value in figures.items():
                cells.setdefault(column, {})[str(seed)] = float(value)
            write_json(arguments.out, record)
    print(*tables(record).values(), sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(exit_code(main))
