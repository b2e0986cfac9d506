"""Avalanche's side of versus_avalanche.py, in its own environment: python avalanche_run.py FOLDER

It reads tasks.npz and settings.json from the folder, and writes avalanche.json there.
"""

import gc
import importlib.metadata
import json
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training import Replay
from torch import Tensor, nn


def _tasks(path: Path, part: str, count: int) -> list[tuple[Tensor, Tensor]]:
    with np.load(path) as file:
        return [
            (torch.from_numpy(file[f"{part}_x{t}"]), torch.from_numpy(file[f"{part}_y{t}"]).long())
            for t in range(count)
        ]


def _dataset(x: Tensor, y: Tensor) -> AvalancheDataset:
    """Avalanche fetches examples one by one, which a list does faster than a `TensorDataset`."""
    return AvalancheDataset([list(zip(x, y, strict=True))])


def _mlp(sizes: list[int]) -> nn.Module:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def main(folder: Path) -> None:
    torch.set_flush_denormal(True)  # As XLA does, or Adam's moments would be slow.
    gc.set_threshold(100_000)  # As bcl-jax does.
    torch.manual_seed(0)
    settings = json.loads((folder / "settings.json").read_bytes())
    train, tests = (_tasks(folder / "tasks.npz", p, settings["tasks"]) for p in ("train", "test"))
    stream = benchmark_from_datasets(train=[_dataset(*task) for task in train]).train_stream
    device = torch.device(settings["device"])
    model = _mlp(settings["sizes"]).to(device)
    strategy = Replay(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), settings["learning_rate"], fused=True),
        criterion=nn.CrossEntropyLoss(),
        mem_size=settings["memory_size"],
        train_mb_size=settings["batch_size"],  # It adds as many stored examples to each batch.
        train_epochs=settings["epochs"],
        device=device,
        evaluator=None,
    )
    start = time.perf_counter()
    for experience in stream:
        strategy.train(experience, num_workers=0)
    next(model.parameters()).cpu()  # Waits for a GPU.
    seconds = time.perf_counter() - start
    with torch.no_grad():
        hits = [model(x.to(device)).argmax(1).cpu() == y for x, y in tests]
    results = {
        "updates": strategy.clock.train_iterations,
        "train_seconds": seconds,
        "final": statistics.fmean(float(hit.float().mean()) for hit in hits),
        "versions": {name: importlib.metadata.version(name) for name in ("avalanche-lib", "torch")},
    }
    (folder / "avalanche.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
