"""Times the reading of users' files: a folder of JPEGs beside torchvision, and how start-up grows with files and rows.

Run it after `cargo build --release`, with torch, torchvision, onnx, onnxscript and scikit-learn installed. The
JPEGs are cuts of scikit-learn's two sample photos.
"""

import json
import os
import subprocess
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision import datasets, transforms

BINARY = Path(__file__).resolve().parents[1] / "target/release/polyreme"
CORES = len(os.sched_getaffinity(0))
BATCH = 64
PHOTOS = 32 * BATCH
ROUNDS = 3
# A file system limits the links to one file.
LINKS_TO_A_FILE = 20_000


def write_photos() -> None:
    random = np.random.default_rng(0)
    for label, photo in enumerate(load_sample_images().images):
        folder = Path(f"photos/{label}")
        folder.mkdir(parents=True)
        for number in range(PHOTOS // 2):
            top = random.integers(photo.shape[0] - 375)
            left = random.integers(photo.shape[1] - 500)
            Image.fromarray(photo[top : top + 375, left : left + 500]).save(folder / f"{number}.jpg", quality=90)


def export_idle_model() -> None:
    """One that takes no time beside the loading."""
    model = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 2))
    torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), "idle.onnx", dynamic_shapes=[{0: "batch"}], verbose=False)


def train(flags: str) -> list[float]:
    """When each step has ended, in seconds from the start."""
    subprocess.run([BINARY, "train", *flags.split(), "--metrics", "log"], check=True, capture_output=True)
    return [json.loads(line)["elapsed"] for line in Path("log").read_text().splitlines()]


def load_in_torchvision(augments: bool, workers: int) -> list[float]:
    centre = [transforms.Resize(224), transforms.CenterCrop(224)]
    drawn = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    transform = transforms.Compose([*(drawn if augments else centre), transforms.ToTensor(), normalize])
    folder = datasets.ImageFolder("photos", transform)
    return [time.perf_counter() for _ in torch.utils.data.DataLoader(folder, BATCH, shuffle=True, num_workers=workers)]


def images_a_second(times: list[float]) -> float:
    """Workers deliver their first batches together, so those are left out."""
    steady = times[CORES - 1 :]
    return BATCH * (len(steady) - 1) / (steady[-1] - steady[0])


def compare_loading(augments: bool) -> str:
    flags = f"idle.onnx --data photos --normalize imagenet --batch-size {BATCH} --epochs 1"
    if augments:
        flags += " --augment crop,flip"

    rounds = []
    for _ in range(ROUNDS):
        theirs = max(images_a_second(load_in_torchvision(augments, workers)) for workers in (0, CORES))
        ours = images_a_second(train(flags))
        rounds.append([ours, ours / theirs])
    speed, faster = np.median(rounds, axis=0)
    return f"{'augmented' if augments else 'centred'}: {speed:.0f} images a second, {faster:.1f} times torchvision"


def start_on_images(count: int) -> float:
    for number in range(count):
        link = Path(f"many-{count}/{number % 2}/{number}.jpg")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(f"photos/0/{number // LINKS_TO_A_FILE}.jpg")
    return min(train(f"idle.onnx --data many-{count} --steps 1")[0] for _ in range(ROUNDS))


def start_on_table(count: int) -> float:
    numbers = np.random.default_rng(0).random((count, 10))
    rows = np.column_stack([numbers, np.arange(count) % 2, np.arange(count) % 7])
    header = ",".join([*"abcdefghij", "label", "kind"])
    np.savetxt("table.csv", rows, fmt="%.6g", delimiter=",", header=header, comments="")
    flags = "mlp --data table.csv --categorical kind --fill-missing --standardize --steps 1"
    return min(train(flags)[0] for _ in range(ROUNDS))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_photos()
        export_idle_model()
        for augments in (False, True):
            print(compare_loading(augments), flush=True)
        for count in (100_000, 1_000_000):
            print(f"{count:,} images: the first step ends after {start_on_images(count):.2f} s", flush=True)
            print(f"{count:,} rows: the first step ends after {start_on_table(count):.2f} s", flush=True)


if __name__ == "__main__":
    main()
