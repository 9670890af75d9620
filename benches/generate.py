"""Published language models beside transformers: their logits, their greedy text, and tokens a second.

    cargo build --release --bin polyreme --example logits
    python benches/generate.py HuggingFaceTB/SmolLM2-135M distilbert/distilgpt2

A rate leaves out loading and the prompt: it runs from the first token to the last, as the median of runs in turns.
transformers is timed in f32, in which it gives our numbers, and in bf16. If llama-bench is on the path, and the package
gguf installed, llama.cpp is timed too, on a Llama's weights in f16.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

RELEASE = Path(__file__).parent.parent / "target" / "release"
PROMPT = "The trireme was a warship of the ancient Mediterranean. Its long history begins"
TOKENS, ROUNDS = 64, 3


@dataclass
class Written:
    text: str
    rate: float


def ours(name: str) -> Written:
    command = [RELEASE / "polyreme", "generate", name, "--prompt", PROMPT, "--max-tokens", TOKENS]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdout
        pieces = [(piece, time.perf_counter()) for piece in iter(partial(process.stdout.read, 4096), b"")]
    return Written(b"".join(piece for piece, _ in pieces).decode()[:-1], (TOKENS - 1) / (pieces[-1][1] - pieces[0][1]))


def theirs(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Written:
    times = []

    def clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    given = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**given, max_new_tokens=TOKENS, do_sample=False, logits_processor=[clock])
    text = tokenizer.decode(tokens[0, given["input_ids"].shape[1] :], skip_special_tokens=True)
    if len(times) < TOKENS and model.dtype == torch.float32:
        sys.exit("the model stops early, so its rate cannot be measured with this prompt")
    return Written(str(text), (len(times) - 1) / (times[-1] - times[0]))


def logit_difference(name: str, model: PreTrainedModel, tokens: torch.Tensor) -> float:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        np.savez(f"{folder}/in.npz", tokens=tokens)
        subprocess.run([RELEASE / "examples" / "logits", name, f"{folder}/in.npz", f"{folder}/out.npz"], check=True)
        return float(np.abs(np.load(f"{folder}/out.npz")["logits"] - model(tokens).logits.numpy()).max())


def llama_cpp(model: PreTrainedModel) -> float:
    """The file has no tokenizer, and its heads are not in llama.cpp's order, which changes no time."""
    import gguf

    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    with tempfile.NamedTemporaryFile() as file:
        writer = gguf.GGUFWriter(file.name, "llama")
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        for name, weight in model.named_parameters():
            array = weight.detach().numpy()
            writer.add_tensor(names.get_name(name, [".weight"]), array.astype("float16") if array.ndim > 1 else array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

        command = f"llama-bench -m {file.name} -p 0 -n {TOKENS} -r {ROUNDS} -t {os.cpu_count()} -o json"
        return float(json.loads(subprocess.check_output(command.split()))[0]["avg_ts"])


def compare(name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    wide, narrow = (AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for dtype in ["float32", "bfloat16"])
    text = theirs(wide, tokenizer).text
    difference = logit_difference(name, wide, tokenizer(PROMPT + text, return_tensors="pt")["input_ids"])
    verdict = "is the same" if ours(name).text == text else "DIFFERS"
    print(f"{name}: logits differ by {difference:.1e}; the text {verdict}")

    rounds = [[ours(name).rate, theirs(wide, tokenizer).rate, theirs(narrow, tokenizer).rate] for _ in range(ROUNDS)]
    own, f32, bf16 = np.median(rounds, axis=0)
    print(f"  tokens/s: {own:.1f}, against {f32:.1f} in f32 and {bf16:.1f} in bf16")
    if shutil.which("llama-bench") and wide.config.model_type == "llama":
        print(f"  llama.cpp: {llama_cpp(wide):.1f}")


for published in sys.argv[1:]:
    compare(published)
