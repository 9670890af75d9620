"""Times a training step on one GPU beside PyTorch, eager and compiled with CUDA graphs, and compares the first losses.

It runs in the bundle of scripts/gpu-bundle, and needs torch, torchvision, transformers and onnx.
All run at once in processes of their own until they have compiled, and then take the GPU in turn.
With REHEARSAL=1, models are tiny and PyTorch uses the CPU.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from threading import BrokenBarrierError

import models
import numpy as np
import torch

REHEARSAL = bool(os.environ.get("REHEARSAL"))
DEVICE, WARM_UP, STEPS = ("cpu", 2, 5) if REHEARSAL else ("cuda", 10, 50)
BATCHES = 5
SIDE = 8 if REHEARSAL else 224
LARGE = (
    {"tokens": 300, "positions": 8, "width": 64, "depth": 1}
    if REHEARSAL
    else {"tokens": 50257, "positions": 1024, "width": 768, "depth": 12}
)
WORKLOADS: dict[str, tuple[Callable[[], torch.nn.Module], int]] = {
    "mlp": (models.mlp, 128),
    "cnn": (models.cnn, 64),
    "resnet": (models.resnet, 64),
    "gpt": (models.Gpt, 16),
    "gpt-2, bf16": (partial(models.Gpt, **LARGE, head=64), 16),
    "resnet-50, bf16": (models.resnet50, 256),
}
Steps = list[tuple[float, float]]


def stepper(model: torch.nn.Module, narrow: bool, compiled: bool) -> Callable[[torch.Tensor, torch.Tensor], float]:
    """A step as ours is: it uploads a batch, and fetches the loss."""
    model = model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def forward(x: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=narrow):
            return torch.nn.functional.cross_entropy(model(x).flatten(0, -2), label.flatten())

    loss_of = torch.compile(forward, mode="reduce-overhead", disable=REHEARSAL) if compiled else forward

    def step(x: torch.Tensor, label: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = loss_of(x.to(DEVICE, non_blocking=True), label.to(DEVICE, non_blocking=True))
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step


def polyreme(folder: str, batch: int, narrow: bool) -> Steps:
    flags = f"--batch-size {batch} --places cuda:0 --precision {'bf16' if narrow else 'f32'} --no-shuffle --metrics log"
    flags += f" --steps {STEPS}"
    subprocess.run(
        [Path(__file__).resolve().with_name("polyreme"), "train", "m.onnx", "--data", "d.npz", *flags.split()],
        cwd=folder,
        check=True,
    )
    return [(step["elapsed"], step["loss"]) for step in map(json.loads, Path(folder, "log").read_text().splitlines())]


def contest(name: str, alone: AbstractContextManager[bool], ready: Callable[[], int]) -> None:
    torch.backends.cudnn.allow_tf32 = False
    warnings.simplefilter("ignore")
    (build, batch), narrow = WORKLOADS[name], "bf16" in name
    batch = 2 if REHEARSAL else batch

    def fresh() -> torch.nn.Module:
        torch.manual_seed(0)
        return build()

    model, rows = fresh(), batch * BATCHES
    image = (3, SIDE, SIDE) if build is models.resnet50 else (1, 28, 28)
    x, label = torch.rand(rows, *image), torch.randint(10, (rows,))
    if isinstance(model, models.Gpt):
        x, label = (torch.randint(model.token.num_embeddings, (rows, len(model.position))) for _ in range(2))
    batches = list(
        zip(
            *(own.split(batch) for own in ((x, label) if REHEARSAL else (x.pin_memory(), label.pin_memory()))),
            strict=True,
        )
    ) * (STEPS // BATCHES)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/d.npz", x=x.numpy(), label=label.numpy())
        names = {
            "input_names": ["x"],
            "dynamic_axes": {"x": {0: "batch"}},
            "training": torch.onnx.TrainingMode.TRAINING,
        }
        torch.onnx.export(model, (x[:2],), f"{folder}/m.onnx", dynamo=False, do_constant_folding=False, **names)
        eager, compiled = stepper(fresh(), narrow, False), stepper(fresh(), narrow, True)
        for own in batches[:3]:
            compiled(*own)
        with suppress(BrokenBarrierError):
            ready()
        with alone:
            ours = np.array(polyreme(folder, batch, narrow))
            theirs = [
                np.array([(step(*own), time.perf_counter())[::-1] for own in batches]) for step in (eager, compiled)
            ]
    plain, best, own_ms = (1e3 * np.median(np.diff(steps[WARM_UP:, 0])) for steps in (*theirs, ours))
    off = np.max(np.abs(ours[:3, 1] / theirs[0][:3, 1] - 1))
    print(
        f"| {name} | {plain:.3f} | {best:.3f} | {own_ms:.3f} | {plain / own_ms:.2f} | {best / own_ms:.2f} | {off:.0e} |"
    )
    sys.exit(not off < (2e-2 if narrow else 1e-3))


def main() -> None:
    print("| model | eager, ms | compiled, ms | Polyreme, ms | times eager | times compiled | losses differ by |")
    context = multiprocessing.get_context("spawn")
    alone, barrier = context.Lock(), context.Barrier(len(WORKLOADS))
    # One that fails before it is ready does not hold up the others for good.
    jobs = [context.Process(target=contest, args=(name, alone, partial(barrier.wait, 400))) for name in WORKLOADS]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    sys.exit(any(job.exitcode for job in jobs))


if __name__ == "__main__":
    main()
