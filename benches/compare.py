"""Times a training step beside PyTorch, from the same weights, on the same batches and cores.

Run it after `cargo build --release`, with torch, torchvision, transformers, onnx and safetensors installed. Arguments
choose among the models. The contestants take turns, and each figure is the median of the rounds. PyTorch runs as it
comes, and tuned: channels-last, with fused Adam.
"""

import copy
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import models
import numpy as np
import torch
from safetensors.torch import save_file

BINARY = Path(__file__).resolve().parents[1] / "target/release/polyreme"
BUILT_IN = ("mlp", "cnn", "resnet", "gpt")
ROUNDS = 5


class Workload(NamedTuple):
    build: Callable[[], torch.nn.Module]
    batch: int
    sample: tuple[int, ...]
    steps: int


WORKLOADS = {
    "mlp": Workload(models.mlp, 128, (1, 28, 28), 100),
    "cnn": Workload(models.cnn, 64, (1, 28, 28), 40),
    "resnet": Workload(models.resnet, 64, (1, 28, 28), 20),
    "gpt": Workload(models.Gpt, 16, (64,), 16),
    "odd": Workload(models.odd, 61, (3, 29, 29), 20),
    "resnet18": Workload(models.resnet18, 32, (3, 64, 64), 6),
    "mobilenet": Workload(models.mobilenet, 32, (3, 64, 64), 6),
    "bert": Workload(models.Bert, 8, (128,), 5),
}

Steps = list[tuple[float, float]]
"""The time and the loss at each step."""


def pytorch(model: torch.nn.Module, data: dict[str, torch.Tensor], batch: int, tuned: bool) -> Steps:
    model = copy.deepcopy(model).to(memory_format=torch.channels_last if tuned else torch.preserve_format)
    optimizer, steps = torch.optim.Adam(model.parameters(), fused=tuned), []
    for x, label in zip(data["x"].split(batch), data["label"].split(batch), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), label.flatten())
        loss.backward()
        optimizer.step()
        steps.append((time.perf_counter(), loss.item()))
    return steps


def call(line: str) -> bytes:
    return subprocess.run([str(BINARY), *line.split()], check=True, capture_output=True).stdout


def polyreme(line: str) -> Steps:
    call(f"{line} --metrics log")
    return [(step["elapsed"], step["loss"]) for step in map(json.loads, Path("log").read_text().splitlines())]


def hand_over(name: str, model: torch.nn.Module, x: torch.Tensor) -> str:
    """Writes the model, and gives the arguments that name it."""
    if name in BUILT_IN:
        save_file(model.state_dict(), "weights.safetensors")
        return f"{name} --weights weights.safetensors"
    warnings.simplefilter("ignore")
    keep_norms = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(copy.deepcopy(model), (x,), "model.onnx", input_names=["x"], dynamo=False, **keep_norms)
    return "model.onnx"


def row(name: str) -> str:
    build, batch, sample, steps = WORKLOADS[name]
    shape, model = (batch * steps, *sample), build().train()
    x = torch.rand(shape) if len(sample) > 1 else torch.randint(256, shape)
    data = {"x": x, "label": torch.randint(256, shape) if name == "gpt" else torch.arange(len(x)) % 10}
    save_file(data, "data.safetensors")
    line = f"train {hand_over(name, model, x[:batch])} --data data.safetensors --batch-size {batch} --no-shuffle"
    rounds = []
    for _ in range(ROUNDS):
        runs = np.array([pytorch(model, data, batch, False), polyreme(line), pytorch(model, data, batch, True)])
        np.testing.assert_allclose(runs[1, :2, 1], runs[0, :2, 1], rtol=2e-2, err_msg="they are not the same model")
        plain, ours, tuned = 1e3 * np.median(np.diff(runs[:, 1 + steps // 5 :, 0]), axis=1)
        rounds.append([ours, plain / ours, tuned / ours])
    # Each trace has one core's peak measured anew, which a busy machine only ever lowers.
    reports = []
    for _ in range(5):
        call(f"{line} --trace trace.json")
        reports.append(json.loads(call("report trace.json --json")))
    report = max(reports, key=lambda report: report["peaks"]["gflops"])
    megaflops = sum(kernel["gflops"] * kernel["total_ms"] for kernel in report["kernels"]) / report["steps"]
    ours, plain, tuned = np.median(rounds, axis=0)
    share = megaflops / ours / (report["peaks"]["gflops"] * len(os.sched_getaffinity(0)))
    return f"| `{name}` | {batch} | {ours:.1f} ms | {share:.0%} | {plain:.1f} | {tuned:.1f} |"


def main() -> None:
    print("| model | batch | step | of peak | times PyTorch | times PyTorch, tuned |\n" + "| --- " * 6 + "|")
    for name in sys.argv[1:] or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            print(row(name), flush=True)


if __name__ == "__main__":
    main()
