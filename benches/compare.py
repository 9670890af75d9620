"""Times a training step beside PyTorch, from the same weights, on the same batches and cores.

Run it after `cargo build --release`, with torch, torchvision, transformers, onnx, onnxscript and safetensors
installed. Arguments choose among the rows, or `eager`. The contestants take turns, each in a process of its own, and
each figure is the median of the rounds. PyTorch is tuned: channels-last, fused Adam, and autocast for `bf16`.
"""

import json
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import models
import numpy as np
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

SCRIPT = Path(__file__).resolve()
BINARY = SCRIPT.parents[1] / "target/release/polyreme"
BUILT_IN = ("mlp", "cnn", "resnet", "gpt")
ROUNDS = 3
RATE = 1e-5


class Workload(NamedTuple):
    build: Callable[[], torch.nn.Module]
    batch: int
    sample: tuple[int, ...]
    steps: int
    precision: str = "f32"


WORKLOADS = {
    "smol": Workload(models.Smol, 2, (512,), 3),
    "smol-bf16": Workload(models.Smol, 2, (512,), 3, "bf16"),
    "resnet50": Workload(models.resnet50, 16, (3, 224, 224), 3),
    "resnet50-bf16": Workload(models.resnet50, 16, (3, 224, 224), 3, "bf16"),
    "mobilenet": Workload(models.mobilenet, 32, (3, 224, 224), 4),
    "vit": Workload(models.vit, 16, (3, 224, 224), 3),
    "mlp": Workload(models.mlp, 128, (1, 28, 28), 100),
    "cnn": Workload(models.cnn, 64, (1, 28, 28), 40),
    "resnet": Workload(models.resnet, 64, (1, 28, 28), 20),
    "gpt": Workload(models.Gpt, 16, (64,), 16),
    "odd": Workload(models.odd, 61, (3, 29, 29), 20),
}


class Measured(NamedTuple):
    step_ms: float
    peak_mb: float
    first_loss: float


def build(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    return WORKLOADS[name].build().train()


def train_in_pytorch(name: str) -> None:
    workload, data = WORKLOADS[name], load_file("data.safetensors")
    model = build(name).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE, fused=True)
    with Path("log").open("w") as log:
        for x, label in zip(data["x"].split(workload.batch), data["label"].split(workload.batch), strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled=workload.precision == "bf16"):
                loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), label.flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(json.dumps({"loss": loss.item(), "elapsed": time.perf_counter()}), file=log)


def measure(command: list[str]) -> Measured:
    """GNU time is in between, because a child's peak would start from that of this process."""
    subprocess.run(["time", "-o", "peak", "-f", "%M", *command], check=True, capture_output=True)
    steps = [json.loads(line) for line in Path("log").read_text().splitlines()]
    elapsed = [step["elapsed"] for step in steps[len(steps) // 5 :]]
    return Measured(1e3 * np.median(np.diff(elapsed)), int(Path("peak").read_text()) / 1e3, steps[0]["loss"])


def hand_over(name: str, x: torch.Tensor) -> list[str]:
    """Writes the model, and gives the arguments that name it."""
    if name.startswith("smol"):
        return [snapshot_download(models.Smol.NAME, allow_patterns=["*.json", "*.safetensors"])]
    model = build(name)
    if name in BUILT_IN:
        save_file(model.state_dict(), "weights.safetensors")
        return [name, "--weights", "weights.safetensors"]
    warnings.simplefilter("ignore")
    keep_norms = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    free = {"x": {0: "batch"}}
    torch.onnx.export(model, (x[:2],), "model.onnx", input_names=["x"], dynamic_axes=free, dynamo=False, **keep_norms)
    return ["model.onnx"]


def row(name: str) -> str:
    _, batch, sample, steps, precision = WORKLOADS[name]
    shape = (batch * steps, *sample)
    is_text = len(sample) == 1
    x = torch.randint(256, shape) if is_text else torch.rand(shape)
    labels = torch.randint(256, shape) if is_text else torch.arange(len(x)) % 10
    save_file({"x": x, "label": labels}, "data.safetensors")
    flags = f"--data data.safetensors --batch-size {batch} --no-shuffle --metrics log"
    flags += f" --lr {RATE} --precision {precision}"
    command = [str(BINARY), "train", *hand_over(name, x), *flags.split()]

    rounds = []
    for _ in range(ROUNDS):
        theirs = measure([sys.executable, str(SCRIPT), "--pytorch", name])
        ours = measure(command)
        np.testing.assert_allclose(ours.first_loss, theirs.first_loss, rtol=2e-2, err_msg="they are not the same model")
        rounds.append([ours.step_ms, theirs.step_ms / ours.step_ms, ours.peak_mb, theirs.peak_mb / ours.peak_mb])
    step, faster, peak, leaner = np.median(rounds, axis=0)
    return f"| `{name}` | {batch} | {step:,.{int(step < 100)}f} ms | {faster:.1f} | {peak:,.0f} MB | {leaner:.1f} |"


def eager() -> str:
    """What `cargo bench --bench eager` times."""
    x, labels = torch.full((32, 64), 0.5), torch.zeros(32, dtype=torch.long)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step() -> None:
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    add, whole = (np.median(timeit.repeat(call, number=1000, repeat=5)) * 1e3 for call in (lambda: x + x, step))
    return f"PyTorch: add {add:.1f} µs, step {whole:.0f} µs"


def main() -> None:
    if sys.argv[1:2] == ["--pytorch"]:
        train_in_pytorch(sys.argv[2])
    elif sys.argv[1:] == ["eager"]:
        print(eager())
    else:
        print("| model | batch | step | times as fast | peak | times as lean |\n" + "| --- " * 6 + "|")
        for name in sys.argv[1:] or WORKLOADS:
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                print(row(name), flush=True)


if __name__ == "__main__":
    main()
