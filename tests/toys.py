"""Tiny problems, and the NumPy mathematics that expected values come from."""

import contextlib
import functools
import gzip
import struct

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bcl_jax as bj
from bcl_jax.data.streams import PastTasks
from bcl_jax.sources.later import read_inputs
from bcl_jax.store.checkpoints import find_checkpoint_folders


@functools.cache
def sample():
    return bj.load_dataset("mnist_sample")


def blobs(classes=6, train=40, test=10, features=12):
    """Well separated classes of uint8 vectors: class c lights up its own two features."""
    rng = np.random.default_rng(0)

    def split(count):
        y = rng.permutation(np.repeat(np.arange(classes), count))
        lit = np.arange(features)[None] // 2 == y[:, None]
        return bj.Split((200 * lit + rng.integers(0, 50, lit.shape)).astype(np.uint8), y)

    return bj.Dataset(split(train), split(test))


def tagged(sizes):
    """A stream of one class per task whose inputs are their own row numbers."""
    y = np.repeat(np.arange(len(sizes)), sizes)
    split = bj.Split(np.arange(len(y), dtype=np.float32)[:, None], y)
    return bj.split_stream(bj.Dataset(split, split), len(sizes))


def problem_for(stream, kind="class", model=None, **mlp):
    scenario = bj.Scenario(kind, stream.heads)
    model = model or bj.MLP(scenario.outputs, **{"width": 16, "depth": 1, **mlp})
    return bj.Problem(model, scenario, stream.example, *stream.moments())


def clock(task, step=0, steps=10):
    return bj.Clock(*jnp.int32(np.array([task, step, steps])))


def host(tree):
    return jax.tree.map(np.asarray, tree)


def everything(task):
    return host(task.take(jnp.arange(int(task.size))))


WITHOUT_GRADIENTS = "ncm", "slda", "ranpac"
SmallMLP = functools.partial(bj.MLP, width=16, depth=1)


class Normalised(nn.Module):
    """A network with batch norm and dropout."""

    outputs: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9, name="norm")(x)
        x = nn.Dropout(0.1, deterministic=not train)(nn.relu(nn.Dense(16)(x)))
        self.sow("intermediates", "features", x)
        return nn.Dense(self.outputs)(x)


def softmax(z, active=None):
    e = np.exp(z - z.max(1, keepdims=True)) * (1 if active is None else active)
    return e / e.sum(1, keepdims=True)


class Linear:
    """Softmax regression on three tasks of two classes, in the class scenario.

    θ is one matrix: the kernel, with the bias as its last column. Each task has four examples.
    """

    def __init__(self):
        rng = np.random.default_rng(1)
        self.x, self.y = rng.normal(size=(12, 3)).astype(np.float32), np.arange(12) // 2
        split = bj.Split(self.x, self.y)
        self.stream = bj.split_stream(bj.Dataset(split, split), 3)
        self.tasks = list(self.stream)
        scenario = bj.Scenario("class", self.stream.heads)
        self.problem = bj.Problem(bj.MLP(6, depth=0), scenario, self.stream.example)

    def batch(self, task):
        return self.tasks[task].take(jnp.arange(4))

    def data(self, task):
        return self.x[4 * task : 4 * task + 4], self.y[4 * task : 4 * task + 4]

    def after(self, learner, tasks):
        """The learner's state once `tasks` tasks have ended, with no update."""
        state = learner.init(jax.random.key(0))
        for task in self.tasks[:tasks]:
            state = jax.jit(learner.end_task)(state, task, jax.random.key(1))
        return state

    def update(self, learner, state, task):
        return jax.jit(learner.update)(state, self.batch(task), clock(task), jax.random.key(2))[0]

    @staticmethod
    def matrix(params):
        return np.column_stack([params["head"]["kernel"], params["head"]["bias"]]).astype(float)

    def theta(self, learner, state):
        return self.matrix(learner.weights(state).params)

    @staticmethod
    def logits(theta, x):
        return x @ theta[:, :-1].T + theta[:, -1]

    @staticmethod
    def backward(error, x):
        """The gradient in θ, given the gradient in the logits."""
        return error.T @ np.column_stack([x, np.ones(len(x))])

    def error(self, theta, x, y, task):
        """The gradient of each example's cross-entropy in its logits."""
        return softmax(self.logits(theta, x), np.arange(6) < 2 * task + 2) - np.eye(6)[y]

    def gradients(self, theta, x, y, task, weight=None):
        """The gradients in θ and x of the weighted cross-entropy; by default, of its mean."""
        weight = np.full(len(y), 1 / len(y)) if weight is None else weight
        error = self.error(theta, x, y, task) * weight[:, None]
        return self.backward(error, x), error @ theta[:, :-1]

    def fisher(self, theta, x, y, task):
        """The mean of the examples' squared gradients."""
        return np.mean([self.gradient(theta, x[[i]], y[[i]], task) ** 2 for i in range(len(y))], 0)

    def gradient(self, *args):
        return self.gradients(*args)[0]


IDX_NAMES = [f"{s}-{k}-ubyte" for s in ("train", "t10k") for k in ("images-idx3", "labels-idx1")]


def idx_arrays():
    rng = np.random.default_rng(0)
    return [
        array
        for count in (40, 20)
        for array in (
            rng.integers(0, 256, (count, 4, 4), np.uint8),
            np.arange(count, dtype=np.uint8) % 10,
        )
    ]


def idx_bytes(array):
    return struct.pack(f">BBBB{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, rename=lambda name: name + ".gz", pack=gzip.compress):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(IDX_NAMES, idx_arrays(), strict=True):
        (folder / rename(name)).write_bytes(pack(idx_bytes(array)))
    return folder


def hearing(function):
    """Callbacks that give `function` the `Progress` after each chunk of steps."""
    callback = bj.Callback()
    callback.on_progress = lambda event: function(event.progress)
    return [callback]


def latest_snapshot(workdir):
    (group,) = (workdir / "checkpoints").iterdir()
    return find_checkpoint_folders(group)[0].load()


@contextlib.contextmanager
def compilations(clear=True):
    """A list that gains an entry for each program that is compiled, by default from no cache."""
    compiled = []

    def count(event, seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(seconds)

    if clear:
        jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


class BagOfWords(nn.Module):
    """The mean of the tokens' embeddings, and one hidden layer."""

    outputs: int

    @nn.compact
    def __call__(self, ids):
        embedded = nn.Embed(20, 8, name="words")(ids.astype(int))
        h = jnp.tanh(nn.Dense(8, name="mix")(embedded.mean(1, where=(ids >= 0)[..., None])))
        self.sow("intermediates", "features", h)
        return nn.Dense(self.outputs, name="head")(h)


def sentences(count=120):
    """Rows of 2 to 5 ids below 20. Those of class c have the id c among others from 4 on."""
    rng = np.random.default_rng(0)
    y = np.arange(count) % 4
    return [[*rng.integers(4, 20, rng.integers(1, 5)).tolist(), int(c)] for c in y], y


WORDS = ["cat", "dog", "owl", "hen", "the", "a", "my", "old", "big"]


def texts(count=48):
    ids, y = sentences(count)
    return [" ".join(WORDS[i if i < 4 else 4 + i % 5] for i in row) for row in ids], [
        WORDS[c] for c in y
    ]


def first_tier(kept, *others):
    """Parameters of a costly test, of which only `kept` is tried by default."""
    whole = (own if isinstance(own, tuple) else (own,) for own in others)
    return [kept, *(pytest.param(*own, marks=pytest.mark.integration) for own in whole)]


def read_like(data, x):
    """`x` as `predict` reads it after learning `data`, with nothing trained or compiled."""
    past = PastTasks((data.head,), (len(data.train.y),), (data.columns,))
    return read_inputs(x, past, jax.ShapeDtypeStruct(data.train.x.shape[1:], data.train.x.dtype), 0)
