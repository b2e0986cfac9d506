"""Balanced Continual Learning (Raghavan & Balaprakash 2021) and its baselines in functional JAX.

The names below are the public API. The modules that define them may move.
"""

from bcl_jax.data.dataset import Dataset, Split
from bcl_jax.data.labels import Head
from bcl_jax.data.sine import sine_tasks
from bcl_jax.data.sources import load_dataset
from bcl_jax.data.stream_kinds import permuted_stream, rotated_stream, split_stream, task_stream
from bcl_jax.data.streams import Stream
from bcl_jax.data.tasks import Batch, Task
from bcl_jax.data.transforms import crop_and_flip
from bcl_jax.errors import Stopped, StorageError, UserError
from bcl_jax.experiment.balance import check_run_balance
from bcl_jax.experiment.config import make_config
from bcl_jax.experiment.finished import load_run
from bcl_jax.experiment.loading import load_config
from bcl_jax.experiment.runner import run_experiment
from bcl_jax.game.balance import Balance, check_balance
from bcl_jax.game.cost import (
    Terms,
    delta_x_gradient,
    hamiltonian,
    hamiltonian_terms,
    params_gradient,
)
from bcl_jax.game.gamma import task_weights
from bcl_jax.game.players import player1_step, player2_step, project
from bcl_jax.game.position import Position
from bcl_jax.game.saddle import Game, SaddleInfo, SaddleState, saddle_init, saddle_step
from bcl_jax.learning.conformance import check_learner
from bcl_jax.learning.descent import TrainState, descend, start_training
from bcl_jax.learning.distillation import distillation, logit_distance
from bcl_jax.learning.importance import fisher, mas_importance
from bcl_jax.learning.learner import Clock, Epoch, Learner
from bcl_jax.learning.memory import TaskMemory
from bcl_jax.learning.optimizers import scale_by_task_progress, with_clock, with_late_heads
from bcl_jax.learning.penalty import Penalty, PenaltyState, penalized
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.projection import gem_projection
from bcl_jax.learning.reservoir import Reservoir
from bcl_jax.learning.scenario import Scenario
from bcl_jax.methods.balanced import bcl
from bcl_jax.methods.finetune import finetune, naive_rehearsal
from bcl_jax.methods.gem import agem, gem
from bcl_jax.methods.generative import dgr, dgr_distill, rtf
from bcl_jax.methods.lwf import lwf
from bcl_jax.methods.mer import mer
from bcl_jax.methods.penalties import ewc, l2, mas, online_ewc, si
from bcl_jax.methods.plus import PLUS_GAME, bcl_plus
from bcl_jax.methods.released import bcl_released, dpmcl
from bcl_jax.methods.replay import derpp, er, er_ace
from bcl_jax.models.convolutional import ConvNet, WideResNet
from bcl_jax.models.mlp import MLP
from bcl_jax.models.network import Weights
from bcl_jax.report.balance import write_balance
from bcl_jax.report.writing import write_report
from bcl_jax.results import read_results
from bcl_jax.training.cohort import Progress
from bcl_jax.training.loop import Outcome, train
from bcl_jax.training.metrics import (
    average_accuracy,
    backward_transfer,
    forgetting,
    forward_transfer,
)
from bcl_jax.training.recipe import Recipe
from bcl_jax.training.trained import Trained

__all__ = [
    "MLP",
    "PLUS_GAME",
    "Balance",
    "Batch",
    "Clock",
    "ConvNet",
    "Dataset",
    "Epoch",
    "Game",
    "Head",
    "Learner",
    "Outcome",
    "Penalty",
    "PenaltyState",
    "Position",
    "Problem",
    "Progress",
    "Recipe",
    "Reservoir",
    "SaddleInfo",
    "SaddleState",
    "Scenario",
    "Split",
    "Stopped",
    "StorageError",
    "Stream",
    "Task",
    "TaskMemory",
    "Terms",
    "TrainState",
    "Trained",
    "UserError",
    "Weights",
    "WideResNet",
    "agem",
    "average_accuracy",
    "backward_transfer",
    "bcl",
    "bcl_plus",
    "bcl_released",
    "check_balance",
    "check_learner",
    "check_run_balance",
    "crop_and_flip",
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
    "finetune",
    "fisher",
    "forgetting",
    "forward_transfer",
    "gem",
    "gem_projection",
    "hamiltonian",
    "hamiltonian_terms",
    "l2",
    "load_config",
    "load_dataset",
    "load_run",
    "logit_distance",
    "lwf",
    "make_config",
    "mas",
    "mas_importance",
    "mer",
    "naive_rehearsal",
    "online_ewc",
    "params_gradient",
    "penalized",
    "permuted_stream",
    "player1_step",
    "player2_step",
    "project",
    "read_results",
    "rotated_stream",
    "rtf",
    "run_experiment",
    "saddle_init",
    "saddle_step",
    "scale_by_task_progress",
    "si",
    "sine_tasks",
    "split_stream",
    "start_training",
    "task_stream",
    "task_weights",
    "train",
    "with_clock",
    "with_late_heads",
    "write_balance",
    "write_report",
]
