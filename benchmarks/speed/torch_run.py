"""The PyTorch baseline of a case: a shortened run, and then timed updates on its last task."""

import json
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.cases import BATCH, EPOCHS, INPUTS, STEPS, TASKS, Case
from benchmarks.speed.torch_methods import Baseline, Examples, join
from benchmarks.speed.torch_network import forward, init


class Runner:
    compile_seconds, at_once = 0.0, 1

    def __init__(self, case: Case, folder: Path) -> None:
        if torch.cuda.is_available():  # A default device slows every call, so a CPU gets none.
            torch.set_default_device("cuda")
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        self._settings = settings = json.loads((folder / "settings.json").read_bytes())
        with np.load(folder / "tasks.npz") as file:
            train, tests = (
                [
                    Examples(*(torch.as_tensor(file[f"{part}_{v}{t}"]) for v in "xy"))
                    for t in range(TASKS)
                ]
                for part in ("train", "test")
            )
        width, classes = settings["model.width"], [int(task.y.max()) + 1 for task in train]
        self._baseline = baseline = Baseline(init([INPUTS, width, width, classes[-1]]), settings)
        self.scores = [self._evaluate(tests)]
        for self._task, baseline.classes in zip(train, classes, strict=True):
            self._memory = join(baseline.slots) if baseline.slots else None
            mixed = case.method != "bcl" and self._memory is not None
            self._epoch = join([self._task, *baseline.slots]) if mixed else self._task
            self._learn(STEPS)
            before = baseline.task, baseline.slots
            baseline.end_task(self._task)
            self.scores.append(self._evaluate(tests))
        baseline.task, baseline.slots = before

    def _evaluate(self, tests: list[Examples]) -> list[float]:
        hits = (forward(self._baseline.params, x)[-1].argmax(1) == y for x, y in tests)
        return [float(hit.float().mean()) for hit in hits]

    def _learn(self, batches: int) -> int:
        settings, size = self._settings, len(self._epoch.y)
        order = torch.randperm(size)[torch.arange(batches * BATCH) % size]
        repeats = settings.get("method.updates_per_batch", 1)
        for step, rows in enumerate(order.split(BATCH)):
            if settings["optimizer.schedule"] == "linear":
                decay = 1 - step / batches
                self._baseline.learning_rate = settings["optimizer.learning_rate"] * decay
            batch = self._epoch.take(rows)
            for _ in range(repeats):
                drawn = None
                # The draw is from the replay buffer alone, which spares it a copy that ours makes.
                if settings["method.name"].startswith("bcl") and self._memory is not None:
                    drawn = self._memory.take(torch.randint(len(self._memory.y), (BATCH,)))
                self._baseline.update(batch, drawn)
        return batches * repeats

    def seconds_per_update(self, batches: int) -> float:
        start = time.perf_counter()
        updates = self._learn(batches)
        seconds = (self._finished() - start) / updates
        if self._settings["method.name"] == "ewc":
            start = time.perf_counter()
            self._baseline.end_task(self._task)
            seconds += (self._finished() - start) / (EPOCHS * len(self._task.y) / BATCH)
        return seconds

    def _finished(self) -> float:
        self._baseline.params[-1].cpu()  # Waits for a GPU.
        return time.perf_counter()
