"""The `bcl-jax` command."""

import argparse
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
from rich import box
from rich.console import Console
from rich.table import Table

from bcl_jax.cli.flags import apply_flags
from bcl_jax.cli.progress import show_progress
from bcl_jax.cli.startup import collect_garbage_rarely, join_hosts, use_compilation_cache
from bcl_jax.common.errors import Stopped, StorageError, UserError
from bcl_jax.common.results import FILENAME
from bcl_jax.data import sources
from bcl_jax.experiment import reproduction
from bcl_jax.experiment.build import seed_groups
from bcl_jax.experiment.load_run import check_run_balance
from bcl_jax.experiment.loading import load_config
from bcl_jax.experiment.reproduction import reproduction_table
from bcl_jax.experiment.run import Study, make_study, run_experiment
from bcl_jax.experiment.sweep import sweep_values
from bcl_jax.experiment.workdir import default_workdir, stored_results
from bcl_jax.methods.table import METHODS
from bcl_jax.report.balance import balance_text, write_balance
from bcl_jax.report.error_bars import ERRORS
from bcl_jax.report.summary import settings_text, summary, title
from bcl_jax.report.writing import write_report
from bcl_jax.training.devices import is_leader
from bcl_jax.training.memory_estimate import device_bytes


def _counts(values: Sequence[int]) -> str:
    """
    >>> _counts([5000, 5000, 7])
    '2 × 5,000; 7'
    """
    repeats = ((len(list(same)), value) for value, same in itertools.groupby(values))
    return "; ".join(f"{n} × {value:,}" if n > 1 else f"{value:,}" for n, value in repeats)


def preview(study: Study) -> Iterator[str]:
    """Lines on the tasks, sizes, updates, groups and memory of a study."""
    config, device = study.config, jax.devices()[0].device_kind
    total = sum(len(group.specs(study.seeds)) for group in study.groups)
    yield f"{title(config.to_dict())} on {config.data.source}"
    yield f"Runs: {total}. Groups: {len(study.groups)}. Seeds: {len(study.seeds)}."
    yield f"Devices: {jax.device_count()} × {device}, with {device_bytes() / 1e9:,.1f} GB each."
    if config.validation.first_tasks:
        yield f"Runs stop after task {config.validation.first_tasks}. The winners then run in full."
    for number, group in enumerate(study.groups, 1):
        seeds = seed_groups(group.config, study.seeds)[0]
        job, footprint = study.work(group, seeds[0], config.validation.first_tasks)
        at_once = len(footprint.cohorts(len(group.specs(seeds)))[0])
        updates = sum(job.schedule.task_steps) * job.learner.updates_per_batch
        swept = {key: value for key, value in group.overrides.items() if key in config.sweep}
        yield f"\nGroup {number}  {settings_text(swept | group.grid)}".rstrip()
        sizes = [head.size for head in job.stream.heads]
        yield f"  Tasks: {len(sizes)}, with outputs {_counts(sizes)}"
        yield f"  Training examples: {_counts(job.stream.sizes)}"
        yield f"  Updates per run: {updates:,}"
        yield f"  Runs: {len(group.specs(study.seeds))}, of which {at_once} at once"
        yield f"  Estimated memory per device: {footprint.bytes_per_device(at_once) / 1e9:,.2f} GB"


FAILED, MISTAKE, STOPPED, INTERRUPTED = 1, 2, 75, 130


def _run(args: argparse.Namespace) -> int:
    if args.distributed:
        join_hosts(args.distributed)
    console = Console(quiet=not is_leader(), markup=False, emoji=False, highlight=False)
    logging.getLogger("bcl_jax").setLevel(logging.INFO if is_leader() else logging.ERROR)
    config = load_config(args.config)
    apply_flags(config, args.flags, args.sweep)
    config.sweep = sweep_values(config)
    workdir = args.workdir or default_workdir(config)
    if args.dry_run:
        stored_results(workdir, config)
        console.print(
            *preview(make_study(config)), f"\nWorkdir: {workdir}", sep="\n", soft_wrap=True
        )
        return 0
    with show_progress(title(config.to_dict())) as on_progress:
        results = run_experiment(config, workdir, on_progress=on_progress)
    console.print(summary(results), soft_wrap=True)
    console.print(f"Results: {workdir / FILENAME}", soft_wrap=True)
    return 0 if any(run["status"] == "ok" for run in results["runs"]) else FAILED


def _reproduce(args: argparse.Namespace) -> int:
    cells = list(reproduction.cells(args.benchmark, args.methods, args.scenarios, args.seeds))
    if not args.no_train:
        reproduction.run_cells(cells, args.workdir, args.data_dir, show_progress)
    elif not args.workdir.is_dir():
        raise UserError(f"{args.workdir} is no folder of runs. Name one with --workdir.")
    comparisons = [c for cell in cells for c in reproduction.compare(cell, args.workdir)]
    print(reproduction_table(comparisons))
    return FAILED if any(comparison.failed for comparison in comparisons) else 0


def _report(args: argparse.Namespace) -> int:
    print(write_report(args.runs, args.out, errors=args.errors, baseline=args.baseline))
    print(f"Report: {args.out / 'report.html'}")
    return 0


def _balance(args: argparse.Namespace) -> int:
    overrides = dict(setting.partition("=")[::2] for setting in args.where)
    options = {name: getattr(args, name) for name in ("examples", "steps", "push", "data_dir")}
    balance = check_run_balance(args.workdir, args.seed, overrides, **options)
    print(balance_text(balance))
    out = args.out or args.workdir / "figures"
    write_balance(balance, out, about={"seed": args.seed, "where": overrides, **options})
    print(f"Figure: {out / 'balance.png'}")
    return 0


def _prepare(args: argparse.Namespace) -> int:
    dataset = sources.load_dataset(args.source, args.dir)
    print(f"Read {len(dataset.train.y):,} training and {len(dataset.test.y):,} test examples.")
    return 0


def _methods(args: argparse.Namespace) -> int:
    table = Table("Method", "What it is", "Defaults of --config.method.*", box=box.SIMPLE)
    for name, method in METHODS.items():
        table.add_row(
            name, method.summary, " ".join(f"{k}={v}" for k, v in method.settings().items())
        )
    Console().print(table)
    return 0


def _words(text: str) -> list[str]:
    return [word.strip().lower() for word in text.split(",")]


def _path(text: str) -> Path:
    return Path(text).expanduser()  # A shell leaves the ~ of --workdir=~/runs alone.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("bcl-jax", description="Balanced Continual Learning in JAX.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="train and test a config",
        epilog="Set any key with --config.KEY=VALUE, as in --config.seeds=5.",
        allow_abbrev=False,
    )
    run.add_argument(
        "--config",
        required=True,
        metavar="CONFIG[:METHOD,quick]",
        help="a config file, or the name of a shipped one such as pmnist_icl",
    )
    run.add_argument(
        "--workdir", type=_path, help="where results go (default: a folder under runs/)"
    )
    run.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B,C",
        help="run each value of a key; repeat it for a grid",
    )
    run.add_argument(
        "--dry-run",
        action="store_true",
        help="show the tasks, groups and memory, and train nothing",
    )
    run.add_argument(
        "--distributed",
        metavar="CLUSTER",
        help="join other hosts: slurm, tpu or HOST:PORT,PROCESSES,INDEX",
    )
    run.set_defaults(command=_run)

    reproduce = commands.add_parser("reproduce", help="compare a benchmark's runs with the papers")
    reproduce.add_argument("benchmark", help=" or ".join(reproduction.BENCHMARKS))
    reproduce.add_argument(
        "--methods", type=_words, action="extend", help="as in ewc,si (default: all but bcl_plus)"
    )
    reproduce.add_argument(
        "--scenarios", type=_words, action="extend", help="of itl,idl,icl (default: all)"
    )
    reproduce.add_argument("--seeds", type=int, help="per cell (default: 1 to 5, by its cost)")
    reproduce.add_argument(
        "--workdir", type=_path, default=Path("runs/reproduce"), help="%(default)s"
    )
    reproduce.add_argument("--data-dir", help="a folder of MNIST's files: each cell's data.dir")
    reproduce.add_argument("--no-train", action="store_true", help="only show the finished runs")
    reproduce.set_defaults(command=_reproduce)

    report = commands.add_parser("report", help="turn run folders into tables and figures")
    report.add_argument(
        "runs", nargs="+", type=_path, metavar="RUN", help="a workdir, or a folder of them"
    )
    report.add_argument("--out", type=_path, default=Path("report"), help="%(default)s")
    report.add_argument("--errors", choices=ERRORS, default="std", help="the error bars")
    report.add_argument("--baseline", help="the method to pair the others with (default: bcl)")
    report.set_defaults(command=_report)

    balance = commands.add_parser("balance", help="check whether a BCL run ended at a saddle point")
    balance.add_argument("workdir", type=_path)
    balance.add_argument("--seed", type=int, help="the run's, if there are several")
    balance.add_argument(
        "--where", action="append", default=[], metavar="KEY=VALUE", help="its place in a sweep"
    )
    balance.add_argument(
        "--examples", type=int, default=512, help="new ones, beside as many stored"
    )
    balance.add_argument("--steps", type=int, default=100, help="of each search and each play")
    balance.add_argument("--push", type=float, default=1.0, help="the share by which it raises H")
    balance.add_argument("--data-dir", help="replaces the run's data.dir")
    balance.add_argument("--out", type=_path, help="default: the workdir's figures/")
    balance.set_defaults(command=_balance)

    prepare = commands.add_parser("prepare", help="download a data set if need be, and check it")
    prepare.add_argument(
        "source", help=f"{', '.join(sources.PUBLISHED)}, another TFDS name or an .npz"
    )
    prepare.add_argument("--dir", help="check this folder of the original files instead")
    prepare.set_defaults(command=_prepare)

    commands.add_parser("methods", help="list the methods").set_defaults(command=_methods)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code."""
    parser = _parser()
    args, flags = parser.parse_known_args(argv)
    if flags and args.command is not _run:
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    args.flags = flags
    logging.basicConfig(format="%(message)s")
    logging.getLogger("bcl_jax").setLevel(logging.INFO)
    use_compilation_cache()
    collect_garbage_rarely()
    return exit_code(lambda: args.command(args))


def exit_code(command: Callable[[], int]) -> int:
    """Runs `command`, and turns the failures that users can act on into a message and a code."""
    try:
        return command()
    except (UserError, StorageError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return MISTAKE if isinstance(error, UserError) else FAILED
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return STOPPED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
