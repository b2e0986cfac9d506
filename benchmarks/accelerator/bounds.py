"""What an update of Permuted-MNIST needs on an H100, from the compiled program. Nothing runs."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import bcl_jax
from bcl_jax.experiment.build import config_job, load_data
from bcl_jax.report.markup import markdown_grid
from bcl_jax.training.devices import Devices
from bcl_jax.training.memory import measure_footprint
from bcl_jax.training.programs import prepare
from benchmarks.accelerator import h100, hlo

SWEPT, SEEDS = ("bcl", "bcl_plus"), (1, 8, 64)
HEADER = (
    *("Method", "Seeds", "Launches", "Loops", "Condition reads", "GB moved", "MB copied"),
    *("Bandwidth bound, ms", "Arithmetic bound, ms", "Step's GB", "Job's GB"),
)


def plus_floors(widths: Sequence[int], batch: int) -> tuple[int, int]:
    """The least bytes that an update of `bcl_plus` moves, for one seed of an MLP with Adam.

    The first floor has a kernel for each matmul, which reads its operands and writes its result
    once. Adam reads four arrays and writes three, and all other work is free. The second counts the
    weights alone, as if activations and gradients never left the chip.

    >>> plus_floors([1, 1], batch=1)
    (132, 44)
    """
    layers = list(itertools.pairwise(widths))
    # The clean and the perturbed input each go through the network and, if stored, the teacher.
    forward = [(rows, *layer) for rows in (2 * batch, batch) * 2 for layer in layers]
    # Only player 1 needs the gradient in the first layer's input, and only player 2 the weights'.
    backward = [(2 * batch, *layer) for layer in layers + layers[1:]]
    gradients = [(2 * batch, *layer) for layer in layers]
    weights = sum(m * n for m, n in layers)
    matmuls = sum(rows * (m + n) + m * n for rows, m, n in forward + backward + gradients)
    read = sum(m * n for _, m, n in forward + backward)
    return 4 * (matmuls + 7 * weights), 4 * (read + 6 * weights)


def _row(method: str, seeds: int, card: list[Any]) -> tuple[list[str], str]:
    """A row of the table, and any note below it."""
    config = bcl_jax.load_config(f"pmnist_icl:{method}")
    config.data.source = "mnist_sample"  # A step does not depend on the data set's size.
    job = config_job(config, load_data(config))
    devices, updates = Devices(job, seeds, card), job.learner.updates_per_batch
    footprint = measure_footprint(devices, config.curves.examples)
    step: Any = devices.executable(prepare(devices, 0)["last task"])
    batch, sizes = hlo.one_round(step.as_text()), step.memory_analysis()
    new = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    moved, note = batch.bytes / updates, ""
    if method == "bcl_plus" and seeds == max(SEEDS):
        problem, hidden = job.learner.problem, [config.model.width] * config.model.depth
        widths = problem.example.size, *hidden, problem.scenario.outputs
        floors = (seeds * floor for floor in plus_floors(widths, config.train.batch_size))
        ratios = [f"{moved / floor:.2f} times {floor / 1e9:.1f} GB" for floor in floors]
        note = f"bcl_plus moves {ratios[0]} with a kernel per matmul, and {ratios[1]} of weights."
    return [
        *(method, str(seeds), f"{batch.launches / updates:.0f}", str(batch.loops)),
        f"{batch.condition_reads / updates:.2g}",
        f"{moved / 1e9:.3f}",
        f"{batch.copied_bytes / updates / 1e6:.1f}",
        f"{1000 * moved / h100.BYTES_PER_SECOND:.3f}",
        f"{1000 * batch.flops / updates / h100.TF32_FLOPS:.3f}",
        f"{(sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + new) / 1e9:.2f}",
        f"{footprint.total / 1e9:.2f}",
    ], note


def main(methods: Sequence[str]) -> int:
    card, rows, notes = h100.devices(), [], []
    for method in methods:
        for seeds in SEEDS if method in SWEPT else (1,):
            row, note = _row(method, seeds, card)
            print(*row, sep=" | ", file=sys.stderr)
            rows.append(row)
            notes += [note] if note else []
    print("No GPU was found. These are bounds per update on an H100, and not measurements.\n")
    print(markdown_grid([HEADER, *rows]), *notes, sep="\n\n")
    return 0
