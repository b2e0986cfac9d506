"""Balanced Continual Learning (Raghavan & Balaprakash 2021) and its baselines in functional JAX.

The names below are the public API. The modules that define them may move.
"""

import importlib

from bcl_jax.cli.commands import VERSION as __version__
from bcl_jax.common.errors import Stopped, StorageError, UserError
from bcl_jax.data.dataset import Split
from bcl_jax.data.labels import Head
from bcl_jax.data.streams import Stream
from bcl_jax.data.tasks import Batch, Task
from bcl_jax.data.transforms import crop_and_flip
from bcl_jax.experiment.config import load_config, make_config
from bcl_jax.experiment.load_run import check_run_balance, load_run
from bcl_jax.experiment.run import run_experiment
from bcl_jax.game.balance import Balance, check_balance
from bcl_jax.game.cost import (
    Terms,
    delta_x_gradient,
    hamiltonian,
    hamiltonian_terms,
    params_gradient,
    task_weights,
)
from bcl_jax.game.moves import Position
from bcl_jax.game.players import player1_step, player2_step, project
from bcl_jax.game.saddle import SaddleInfo, SaddleState, saddle_init, saddle_step, value_and_grad
from bcl_jax.game.settings import Game
from bcl_jax.learning.learner import Clock, Epoch, Learner, check_learner
from bcl_jax.learning.losses import distillation, feature_distillation, logit_distance
from bcl_jax.learning.memory import Reservoir, TaskMemory
from bcl_jax.learning.optimizers import (
    TrainState,
    default_optimizer,
    descend,
    minimize,
    scale_by_task_progress,
    start_training,
    with_clock,
    with_late_heads,
)
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import MemoryPolicy, replay_learner
from bcl_jax.learning.scenario import Scenario
from bcl_jax.methods.bcl import bcl
from bcl_jax.methods.bcl_plus import PLUS_GAME, bcl_plus
from bcl_jax.methods.bcl_released import bcl_released, dpmcl
from bcl_jax.methods.closed_form import ncm, slda
from bcl_jax.methods.experience_replay import clser, derpp, er, er_ace, mer
from bcl_jax.methods.finetune import finetune, gdumb, naive_rehearsal
from bcl_jax.methods.gem import agem, gem, gem_projection
from bcl_jax.methods.generative import dgr, dgr_distill, rtf
from bcl_jax.methods.icarl import icarl
from bcl_jax.methods.importance import fisher, mas_importance
from bcl_jax.methods.lwf import lwf
from bcl_jax.methods.penalties import Penalty, PenaltyState, ewc, l2, mas, online_ewc, penalized, si
from bcl_jax.methods.ranpac import ranpac
from bcl_jax.models.backbone import Backbone
from bcl_jax.models.convolutional import ConvNet, SlimResNet, WideResNet
from bcl_jax.models.mlp import MLP
from bcl_jax.models.network import Weights
from bcl_jax.report.balance import write_balance
from bcl_jax.report.writing import write_report
from bcl_jax.sources.dataset import Dataset, load_dataset
from bcl_jax.sources.encoders import Encoder
from bcl_jax.sources.periods import period_stream
from bcl_jax.sources.streams import (
    permuted_stream,
    rotated_stream,
    sine_tasks,
    split_stream,
    task_stream,
)
from bcl_jax.store.results import read_results
from bcl_jax.training.builtin_callbacks import Checkpoints, Curves, ProgressBar, TensorBoard
from bcl_jax.training.callbacks import Callback, Event, Progress
from bcl_jax.training.loading import load
from bcl_jax.training.metrics import (
    anytime_accuracy,
    average_accuracy,
    average_incremental_accuracy,
    backward_transfer,
    forgetting,
    forward_transfer,
    generalization,
    pooled_accuracy,
)
from bcl_jax.training.recipe import Recipe
from bcl_jax.training.train import Outcome, train
from bcl_jax.training.trained import Evaluation, Trained

__all__ = [
    "MLP",
    "PLUS_GAME",
    "Backbone",
    "Balance",
    "Batch",
    "Callback",
    "Checkpoints",
    "Clock",
    "ConvNet",
    "Curves",
    "Dataset",
    "Encoder",
    "Epoch",
    "Evaluation",
    "Event",
    "Game",
    "Head",
    "Learner",
    "MemoryPolicy",
    "Outcome",
    "Penalty",
    "PenaltyState",
    "Position",
    "Problem",
    "Progress",
    "ProgressBar",
    "Recipe",
    "Reservoir",
    "SaddleInfo",
    "SaddleState",
    "Scenario",
    "SlimResNet",
    "Split",
    "Stopped",
    "StorageError",
    "Stream",
    "Task",
    "TaskMemory",
    "TensorBoard",
    "Terms",
    "TrainState",
    "Trained",
    "UserError",
    "Weights",
    "WideResNet",
    "__version__",
    "agem",
    "anytime_accuracy",
    "average_accuracy",
    "average_incremental_accuracy",
    "backward_transfer",
    "bcl",
    "bcl_plus",
    "bcl_released",
    "check_balance",
    "check_learner",
    "check_run_balance",
    "clser",
    "crop_and_flip",
    "default_optimizer",
    "delta_x_gradient",
    "derpp",
    "descend",
    "dgr",
    "dgr_distill",
    "distillation",
    "dpmcl",
    "er",
    "er_ace",
    "ewc",
    "feature_distillation",
    "finetune",
    "fisher",
    "forgetting",
    "forward_transfer",
    "gdumb",
    "gem",
    "gem_projection",
    "generalization",
    "hamiltonian",
    "hamiltonian_terms",
    "icarl",
    "l2",
    "load",
    "load_config",
    "load_dataset",
    "load_run",
    "logit_distance",
    "lwf",
    "make_config",
    "mas",
    "mas_importance",
    "mer",
    "minimize",
    "naive_rehearsal",
    "ncm",
    "online_ewc",
    "params_gradient",
    "penalized",
    "period_stream",
    "permuted_stream",
    "player1_step",
    "player2_step",
    "pooled_accuracy",
    "project",
    "ranpac",
    "read_results",
    "replay_learner",
    "rotated_stream",
    "rtf",
    "run_experiment",
    "saddle_init",
    "saddle_step",
    "scale_by_task_progress",
    "si",
    "sine_tasks",
    "slda",
    "split_stream",
    "start_training",
    "task_stream",
    "task_weights",
    "train",
    "value_and_grad",
    "with_clock",
    "with_late_heads",
    "write_balance",
    "write_report",
]


def __getattr__(name: str) -> object:
    """Imports `bcl_jax.sklearn` at its first use, since it needs an extra."""
    if name != "sklearn":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("bcl_jax.sklearn")
