"""python -m benchmarks.plus {search,targets,fair} [--workdir FOLDER] [--no-train]"""

import argparse
import sys
from pathlib import Path

import bcl_jax
from bcl_jax.experiment.startup import use_compilation_cache
from benchmarks.plus import cells, fair, search, targets

STUDIES = {"search": search, "targets": targets, "fair": fair}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.plus")
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--workdir", type=Path, default=Path("runs/plus"), help="%(default)s")
    parser.add_argument("--no-train", action="store_true", help="only show the finished runs")
    arguments = parser.parse_args()
    study = STUDIES[arguments.study]
    use_compilation_cache()
    try:
        for folder, config in () if arguments.no_train else study.plan(arguments.workdir):
            cells.complete(folder, config)
        print(*study.tables(arguments.workdir).values(), sep="\n\n")
    except (bcl_jax.UserError, bcl_jax.StorageError, bcl_jax.Stopped) as error:
        sys.exit(str(error))
