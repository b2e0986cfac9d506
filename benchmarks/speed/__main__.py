"""python -m benchmarks.speed [--networks MLP400] [--methods bcl gem] [--no-full-run]

python -m benchmarks.speed --avalanche PATH/TO/python
python -m benchmarks.speed --against CHECKOUT
python -m benchmarks.speed --convolutions
python -m benchmarks.speed --online
python -m benchmarks.speed --ranpac [BANKING77]
python -m benchmarks.speed --later-tasks
python -m benchmarks.speed --memory
"""

import argparse
import shutil
from pathlib import Path

from benchmarks.speed.cases import CONFIGS, METHODS

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.speed")
    parser.add_argument("--networks", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--no-full-run", action="store_true", help="which needs all of MNIST")
    parser.add_argument(
        "--avalanche",
        metavar="PYTHON",
        help="only compare er with Avalanche's Replay, run by this interpreter with avalanche-lib",
    )
    parser.add_argument(
        "--against",
        type=Path,
        metavar="CHECKOUT",
        help="only compare a small job and a full run with those of another commit",
    )
    parser.add_argument(
        "--convolutions", action="store_true", help="only compare a ResNet's steps with bare jit's"
    )
    parser.add_argument("--online", action="store_true", help="only time online CIFAR's updates")
    parser.add_argument(
        "--ranpac", nargs="?", const="", metavar="BANKING77", help="only compare it with NumPy"
    )
    parser.add_argument("--later-tasks", action="store_true", help="only time Trained.learn")
    parser.add_argument("--memory", action="store_true", help="only measure it, on mapped data")
    arguments = parser.parse_args()
    # The imports come only now, so that only the comparison with PyTorch needs it.
    if arguments.against:
        from benchmarks.speed.waiting import full_run_table, small_job_table

        print(f"{small_job_table(arguments.against)}\n\n{full_run_table(arguments.against)}")
    elif arguments.convolutions:
        from benchmarks.speed.convolutions import convolution_table

        print(convolution_table())
    elif arguments.online:
        from benchmarks.speed.online import online_table

        print(online_table())
    elif arguments.ranpac is not None:
        from benchmarks.speed.ridge import ridge_table

        print(ridge_table(arguments.ranpac))
    elif arguments.later_tasks:
        from benchmarks.speed.later_tasks import later_tasks_table

        print(later_tasks_table())
    elif arguments.memory:
        from benchmarks.speed.memory import memory_table

        print(memory_table())
    elif arguments.avalanche is None:
        from benchmarks.speed.measure import measure

        measure(arguments.networks, arguments.methods, full_run=not arguments.no_full_run)
    elif shutil.which(arguments.avalanche):
        from benchmarks.speed.versus_avalanche import avalanche_table

        print(avalanche_table(arguments.avalanche))
    else:
        parser.error(f"--avalanche takes a Python interpreter, not {arguments.avalanche!r}")
