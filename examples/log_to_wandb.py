"""A callback that logs to Weights & Biases, with one W&B run for each seed and setting.

pip install wandb
python examples/log_to_wandb.py    # WANDB_MODE=offline needs no account.
"""

import functools

import numpy as np
import wandb

import bcl_jax


class WandB(bcl_jax.Callback):
    def __init__(self, project: str) -> None:
        self.project = project

    def on_start(self, event: bcl_jax.Event) -> None:
        self.runs = [
            wandb.init(project=self.project, config={"seed": seed, **settings}, reinit="create_new")
            for seed, settings in zip(event.seeds, event.settings, strict=True)
        ]

    def log(self, event: bcl_jax.Event, columns: dict[str, np.ndarray]) -> None:
        for index, run in enumerate(self.runs):
            row = {name: column[index] for name, column in columns.items()}
            run.log({"batches": event.progress.step, **row})

    def on_progress(self, event: bcl_jax.Event) -> None:
        self.log(event, event.info)

    def on_task_end(self, event: bcl_jax.Event) -> None:
        self.log(event, {f"task_{j + 1}": scores for j, scores in enumerate(event.scores.T)})

    def on_end(self, event: bcl_jax.Event) -> None:
        for run in self.runs:
            run.finish()


if __name__ == "__main__":
    stream = bcl_jax.split_stream(bcl_jax.load_dataset("mnist_sample"), tasks=5)
    recipe = bcl_jax.Recipe(method=functools.partial(bcl_jax.er, memory_size=500))
    recipe.sweep(stream, seeds=range(2), callbacks=[WandB("split-mnist")])
