"""Times a training step of each built-in model beside PyTorch, from the same weights, on the same batches and cores.

Run it after `cargo build --release`, with torch and safetensors installed. The two take turns, and each figure is the
median of the rounds. PyTorch runs eagerly, channels-last and with fused Adam, which is its fastest way here.
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

import models
import numpy as np
import torch
from safetensors.torch import save_file

BINARY = Path(__file__).parents[1] / "target/release/polyreme"
WORKLOADS = {"mlp": (models.mlp, 128), "cnn": (models.cnn, 64), "resnet": (models.resnet, 64), "gpt": (models.Gpt, 16)}
ROUNDS, WARM_UP, STEPS = 5, 10, 60


def pytorch(model: torch.nn.Module, data: dict[str, torch.Tensor], batch: int) -> list[tuple[float, float]]:
    """The time and the loss at each step."""
    model = model.to(memory_format=torch.channels_last)
    optimizer, steps = torch.optim.Adam(model.parameters(), fused=True), []
    for x, label in zip(data["x"].split(batch), data["label"].split(batch), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), label.flatten())
        loss.backward()
        optimizer.step()
        steps.append((time.perf_counter(), loss.item()))
    return steps


def polyreme(name: str, model: torch.nn.Module, data: dict[str, torch.Tensor], batch: int) -> list[tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder:
        save_file(model.state_dict(), f"{folder}/weights.safetensors")
        save_file(data, f"{folder}/data.safetensors")
        flags = f"--data data.safetensors --weights weights.safetensors --batch-size {batch} --no-shuffle --metrics log"
        subprocess.run([BINARY, "train", name, *flags.split()], cwd=folder, check=True, capture_output=True)
        return [
            (step["elapsed"], step["loss"]) for step in map(json.loads, Path(folder, "log").read_text().splitlines())
        ]


def main() -> None:
    print("| model | batch | PyTorch | Polyreme | ratio |\n| --- | --- | --- | --- | --- |")
    for name, (build, batch) in WORKLOADS.items():
        rows = batch * STEPS
        data = {"x": torch.rand(rows, 1, 28, 28), "label": torch.randint(10, (rows,))}
        if name == "gpt":
            data = {key: torch.randint(256, (rows, 64)) for key in data}
        times = []
        for _ in range(ROUNDS):
            model = build()
            ours, theirs = np.array(polyreme(name, model, data, batch)), np.array(pytorch(model, data, batch))
            np.testing.assert_allclose(
                ours[:3, 1], theirs[:3, 1], rtol=1e-3, err_msg="they do not train the same model"
            )
            times.append([1e3 * np.median(np.diff(steps[WARM_UP:, 0])) for steps in (theirs, ours)])
        (slow, fast), ratio = np.median(times, axis=0), np.median([a / b for a, b in times])
        print(f"| `{name}` | {batch} | {slow:.1f} ms | {fast:.1f} ms | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
