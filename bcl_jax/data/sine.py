"""A stream of regression tasks that needs no files."""

import numpy as np

from bcl_jax.data.dataset import Dataset
from bcl_jax.data.streams import MAX_TASKS
from bcl_jax.errors import check_count


def sine_tasks(tasks: int = 5, *, examples: int = 1000, seed: int = 0) -> list[Dataset]:
    """y = a·sin(x + φ) on −5 ≤ x ≤ 5, each task with its own a in [0.1, 5] and φ in [0, π].

    The ranges are those of Finn et al. 2017 (arXiv:1703.03400). A task has `examples` for training
    and as many for testing.
    """
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    check_count("examples", examples)
    random, datasets = np.random.RandomState(seed), []
    for _ in range(tasks):
        amplitude, phase = random.uniform(0.1, 5), random.uniform(0, np.pi)
        train, test = (
            (x, amplitude * np.sin(x + phase)) for x in random.uniform(-5, 5, (2, examples))
        )
        datasets.append(Dataset(train, test, regression=True))
    return datasets
