"""python -m benchmarks.defaults FOLDER [--validation] [--streams weather gas] [--out FILE]"""

import argparse
import sys
from pathlib import Path
from typing import Any

from bcl_jax.cli.commands import exit_code
from bcl_jax.common.files import write_json
from benchmarks.defaults.scores import TEST_SEEDS, VALIDATION_SEEDS, recipes, table
from benchmarks.defaults.streams import CASES


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.defaults")
    parser.add_argument("folder", type=Path, help="holds drift/, mnist/ and banking77/")
    parser.add_argument("--validation", action="store_true", help="use no test data, and one seed")
    parser.add_argument("--streams", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--out", type=Path, default=Path("runs/defaults.json"), help="%(default)s")
    arguments = parser.parse_args()
    seeds = VALIDATION_SEEDS if arguments.validation else TEST_SEEDS
    scores: dict[str, dict[str, Any]] = {}
    for name in arguments.streams:
        stream = CASES[name].stream(arguments.folder, arguments.validation)
        for method, recipe in recipes(CASES[name], stream):
            print(f"{name}: {method}", file=sys.stderr)
            outcome = recipe.sweep(stream, seeds=seeds, runs_at_once=1)
            scores.setdefault(name, {})[method] = outcome.scores.tolist()
            write_json(arguments.out, scores)
    print(table(scores))
    return 0


if __name__ == "__main__":
    sys.exit(exit_code(main))
