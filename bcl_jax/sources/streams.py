"""The public ways to make a stream, from data in any accepted form."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from bcl_jax.common.errors import UserError, check_count, check_range
from bcl_jax.common.seeds import seed_key
from bcl_jax.data import transforms
from bcl_jax.data.arrays import TOKENS, check_images
from bcl_jax.data.building import (
    class_counts,
    class_order,
    join_datasets,
    repeat_dataset,
    split_by_class,
)
from bcl_jax.data.labels import Label
from bcl_jax.data.preparation import fit_normalization
from bcl_jax.data.streams import MAX_TASKS, Stream
from bcl_jax.data.tasks import Transform
from bcl_jax.sources.dataset import Dataset, as_dataset
from bcl_jax.sources.encoders import encoder_of, pixel_moments
from bcl_jax.sources.later import read_tasks


def split_stream(
    dataset: Dataset,
    tasks: int,
    *,
    order: Sequence[Label] | None = None,
    order_seed: int | None = None,
    first_classes: int | None = None,
    classes_per_task: int | None = None,
    blur: float = 0.0,
) -> Stream:
    """Splits a data set's classes into tasks, as in Split-MNIST.

    If they do not divide equally, the earlier tasks get one more: 47 classes in five tasks are
    10, 10, 9, 9 and 9.

    Args:
        dataset: the examples.
        tasks: the number of tasks, the first included.
        order: the labels in the order in which they arrive. By default, the data set's. Classes
            that it leaves out are dropped, with their examples.
        order_seed: draws the order instead.
        first_classes: gives the first task this many, and shares the rest among the others.
        classes_per_task: gives each task this many, and the last what remains: 10, 10, 10, 10, 7.
        blur: makes a blurry stream (Bang et al. 2021, arXiv:2103.17230). This share of each class's
            training examples, such as 0.1, is spread evenly over the other tasks. A task is still
            tested on its main classes, which come first in its head.

    Returns:
        The stream.

    Raises:
        UserError: if the classes do not make that many tasks, or the data set is a regression.

    Examples:
        >>> import bcl_jax
        >>> stream = bcl_jax.split_stream(bcl_jax.load_dataset("mnist_sample"), 3, first_classes=4)
        >>> [head.labels for head in stream.heads]
        [(0, 1, 2, 3), (4, 5, 6), (7, 8, 9)]
    """
    dataset = as_dataset(dataset)
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    if dataset.head.regression:
        raise UserError("Regression data has no classes to split. Give its tasks to task_stream.")
    check_range("blur", blur, 0, 0.5)
    order = class_order(dataset.head.labels, order, order_seed)
    counts = class_counts(len(order), tasks, first_classes, classes_per_task)
    return split_by_class(dataset, order, counts, blur)


def permuted_stream(dataset: Dataset, tasks: int, *, permute_first: bool = False) -> Stream:
    """Every task has all examples under its own permutation of the pixels, as in Permuted-MNIST.

    The permutations depend on the run's seed, and are applied as batches are drawn.

    Args:
        dataset: the examples. They need not be images.
        tasks: the number of tasks.
        permute_first: whether the first task is permuted too.

    Returns:
        The stream.

    Examples:
        >>> import bcl_jax
        >>> stream = bcl_jax.permuted_stream(bcl_jax.load_dataset("mnist_sample"), tasks=3)
        >>> stream.sizes, [head.size for head in stream.heads]
        ((6000, 6000, 6000), [10, 10, 10])
    """
    dataset = as_dataset(dataset)
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    entries = dataset.train.x[0].size

    @jax.jit
    def transform(seed: int | jax.Array) -> Transform:
        def permutation(task: jax.Array) -> jax.Array:
            key = jax.random.fold_in(seed_key(seed, "stream"), task)
            keep = (task == 0) & (not permute_first)
            return jnp.where(keep, jnp.arange(entries), jax.random.permutation(key, entries))

        return Partial(transforms.permute, jax.vmap(permutation)(jnp.arange(tasks)))

    return repeat_dataset(dataset, tasks, transform, "permuted")


def rotated_stream(
    dataset: Dataset, tasks: int, *, degrees: float = 180.0, random_angles: bool = False
) -> Stream:
    """Every task has all images under its own anticlockwise rotation, as in Rotated-MNIST.

        the angle of task t of T = degrees·t/T,  t counted from 0

    Args:
        dataset: the images.
        tasks: T, the number of tasks.
        degrees: the range of the angles, from −360 to 360.
        random_angles: whether each run's seed draws the angles from 0 to `degrees` instead.

    Returns:
        The stream.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> data = np.uint8([[[1, 2], [3, 4]]]), [0]
        >>> upright, rotated = bcl_jax.rotated_stream(bcl_jax.Dataset(data, data), tasks=2)
        >>> jax.jit(bcl_jax.Task.take)(rotated, np.arange(1)).x.tolist()  # By 90 degrees.
        [[[2, 4], [1, 3]]]
    """
    dataset = as_dataset(dataset)
    check_count("The number of tasks", tasks, 1, MAX_TASKS)
    check_images(dataset.train.x.shape[1:], "Rotation")
    check_range("degrees", degrees, -360, 360)

    @jax.jit
    def transform(seed: int | jax.Array) -> Transform:
        drawn = jax.random.uniform(seed_key(seed, "stream"), (tasks,))
        shares = drawn if random_angles else jnp.arange(tasks) / tasks
        return Partial(transforms.rotate, jnp.deg2rad(degrees * shares))

    return repeat_dataset(dataset, tasks, transform, "rotated")


def task_stream(tasks: Iterable[Any]) -> Stream:
    """Tasks as they are given, each with its own examples and its own labels or regression targets.

    Args:
        tasks: the tasks in order. Each is a `Dataset`, or whatever that takes alone: a file, a
            folder, a table, `(x, y)` or `(train, test)`. Those are read as the first task was. One
            without test examples is learned whole, and has no score.

    Returns:
        The stream.

    Examples:
        >>> import bcl_jax
        >>> pets = [0.1, 0.9], ["cat", "dog"], [0.2], ["cat"]
        >>> birds = [2.0, 3.0, 3.1], ["hen", "owl", "owl"], [2.9], ["owl"]
        >>> stream = bcl_jax.task_stream([pets, birds])
        >>> stream.sizes, stream.heads[1].labels
        ((2, 3), ('hen', 'owl'))
    """
    stream = join_datasets(read_tasks(tasks))
    encoder_of(stream.columns)  # Refuses tasks of different encoders.
    return stream


def sine_tasks(tasks: int = 5, *, examples: int = 1000, seed: int = 0) -> list[Dataset]:
    """Regression tasks, each a sine wave with its own amplitude a and phase φ.

        y = a·sin(x + φ),  −5 ≤ x ≤ 5,  0.1 ≤ a ≤ 5,  0 ≤ φ ≤ π

    The ranges are those of Finn et al. 2017 (arXiv:1703.03400).

    Args:
        tasks: the number of tasks.
        examples: each task's training examples. It has as many for testing.
        seed: draws the waves and the inputs.

    Returns:
        One data set per task, for `task_stream` or `Recipe.fit`.

    Examples:
        >>> import bcl_jax
        >>> tasks = bcl_jax.sine_tasks(3, examples=64)
        >>> len(tasks), tasks[0].train.y.shape, tasks[0].head.metric
        (3, (64, 1), 'mse')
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


def normalization(
    stream: Stream, normalize: bool, per_channel: bool | None, by: str, robust: bool
) -> tuple[ArrayLike, ArrayLike, bool]:
    """`Problem`'s mean, std and compress: a backbone's own for its pixels, or else the data's."""
    encoder = encoder_of(stream.columns)
    if encoder and not encoder.features and stream.example.dtype != TOKENS:
        return *pixel_moments(encoder), False
    return fit_normalization(stream, normalize, per_channel, by, robust)
