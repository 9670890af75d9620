"""Measures sharded weights, split products and pipelines, on two ranks of one core each unless it says otherwise.

Run it after `cargo build --release --features mpi`, with PyTorch and transformers installed.

smol    a step of SmolLM2-135M, and a rank's peak, on each layout and under PyTorch's FSDP2 over Gloo
memory  each of four ranks' peak, for 24 equal layers, while it trains, checkpoints, resumes and saves
billion a Llama of a billion weights on four ranks, each held to 5 GB
auto    every layout that can be measured, beside the one that --auto-layout chooses
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

BINARY = os.environ.get("POLYREME", Path(__file__).parents[1] / "target/release/polyreme")
SMOL = "HuggingFaceTB/SmolLM2-135M"
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none"
TIMED = "/usr/bin/time -a -o peaks -f %M"


@dataclass
class Measured:
    """The median step after the first, and the largest resident set of any rank."""

    seconds: float
    megabytes: float
    log: str

    def __str__(self) -> str:
        return f"{self.seconds:8.3f} s {self.megabytes:7.0f} MB"


def measure(ranks: int, command: str) -> Measured:
    for name in ["peaks", "metrics"]:
        Path(name).unlink(missing_ok=True)
    done = subprocess.run(
        f"{MPIRUN} -np {ranks} {TIMED} {command}".split(), capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(f"failed: {command}\n{done.stderr}")
    elapsed = [json.loads(line)["elapsed"] for line in Path("metrics").read_text().splitlines()]
    peak = max(map(int, Path("peaks").read_text().split()))
    return Measured(float(np.median(np.diff(elapsed))), peak * 1024 / 1e6, done.stderr)


def train(ranks: int, flags: str, limit: str = "") -> Measured:
    return measure(ranks, f"{limit} {BINARY} train {flags} --threads 1 --metrics metrics")


def write_tokens(rows: int, length: int, vocabulary: int) -> None:
    tokens = np.random.default_rng(0).integers(0, vocabulary, (rows, length + 1))
    np.savez("tokens.npz", x=tokens[:, :-1], label=tokens[:, 1:])


def fsdp_rank() -> None:
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=2)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    mesh = init_device_mesh("cpu", (2,))
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), 2e-5)

    data = np.load("tokens.npz")
    ends = []
    for step in range(3):
        tokens, labels = (torch.from_numpy(data[name][2 * step + rank][None]) for name in ["x", "label"])
        torch.nn.functional.cross_entropy(model(tokens, use_cache=False).logits[0], labels[0]).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(json.dumps({"elapsed": time.perf_counter()}))
    if rank == 0:
        Path("metrics").write_text("\n".join(ends))
    torch.distributed.destroy_process_group()


def smol() -> None:
    write_tokens(16, 512, 49152)
    job = f"{SMOL} --data tokens.npz --batch-size 2 --steps 4"
    print("one core           ", train(1, job), flush=True)
    for layout in ["", "--shard-weights", "--tensor-parallel 2"]:
        print(f"{layout or 'two replicas':19}", train(2, f"{job} {layout}"), flush=True)
    print("FSDP2              ", measure(2, f"{sys.executable} {Path(__file__).resolve()} fsdp_rank"))


def write_equal_layers(width: int) -> float:
    """Gives the weights' megabytes."""
    from onnx import TensorProto, helper, numpy_helper, save

    random = np.random.default_rng(0)
    weights, nodes = [], []
    for layer in range(24):
        weight = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        weights.append(numpy_helper.from_array(weight, f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"y{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"y{layer}"], [f"x{layer + 1}"]))
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])] for name in ["x0", "x24"]]
    graph = helper.make_graph(nodes, "layers", *ends, weights)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), "layers.onnx")
    np.savez("rows.npz", x0=random.standard_normal((256, width), np.float32), label=random.integers(0, 9, 256))
    return 24 * width * width * 4 / 1e6


def memory() -> None:
    weights = write_equal_layers(2048)
    print(f"the weights take {weights:.0f} MB")
    job = "layers.onnx --data rows.npz --batch-size 16 --shard-weights"
    phases = {
        "training": "--steps 3",
        "checkpointing": "--steps 3 --checkpoint run --checkpoint-every 1",
        "resuming": "--steps 6 --checkpoint run --resume",
        "saving weights": "--steps 3 --save trained.safetensors",
        "saving a model": "--steps 3 --save trained.onnx",
        "from --weights": "--steps 3 --weights run/step-6.safetensors",
    }
    for phase, flags in phases.items():
        measured = train(4, f"{job} {flags}")
        print(f"{phase:16}{measured}, {measured.megabytes / weights:.2f} times the weights", flush=True)


def write_llama(folder: str, **sizes: int) -> int:
    """With random weights, whose number it gives."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype="bfloat16")
    model.save_pretrained(folder)
    return int(model.num_parameters())


def billion() -> None:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    count = write_llama("llama", num_hidden_layers=20, vocab_size=32000, **sizes)
    write_tokens(12, 128, 32000)
    job = "llama --data tokens.npz --batch-size 4 --steps 3 --shard-weights --save trained --save-dtype bf16"
    measured = train(4, job, "prlimit --data=5000000000")
    shutil.rmtree("trained")
    print(f"{count:,} weights: {measured}\n{measured.log}")


def auto() -> None:
    write_equal_layers(1024)
    write_tokens(64, 64, 256)
    write_llama(
        "llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=4, num_attention_heads=8, vocab_size=256
    )
    jobs = [
        "gpt --data tokens.npz --batch-size 16 --steps 20",
        "layers.onnx --data rows.npz --batch-size 32 --steps 12",
        "llama --data tokens.npz --batch-size 1 --steps 12",
    ]
    layouts = ["", "--shard-weights", "--tensor-parallel 2"]
    layouts += [f"--stages 2 --micro-batches {count}" for count in [2, 4, 8]]
    for job in jobs:
        rounds = [[train(2, f"{job} {layout}") for layout in [*layouts, "--auto-layout"]] for _ in range(3)]
        seconds = np.median([[own.seconds for own in measured] for measured in rounds], axis=0)
        print(job)
        for layout, own in zip(layouts, seconds, strict=False):
            print(f"  {layout or 'two replicas':32}{1e3 * own:8.1f} ms")
        chosen = {measured[-1].log.splitlines()[0] for measured in rounds}
        print(f"  chosen: {1e3 * seconds[-1]:.1f} ms, {seconds[-1] / min(seconds[:-1]):.2f} times the best; {chosen}")


def main() -> None:
    measures = {own.__name__: own for own in (smol, memory, billion, auto)}
    if sys.argv[1:] == ["fsdp_rank"]:
        return fsdp_rank()
    if len(sys.argv) != 2 or sys.argv[1] not in measures:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        measures[sys.argv[1]]()


if __name__ == "__main__":
    main()
