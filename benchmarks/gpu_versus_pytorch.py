"""Sennit's speed on one GPU beside torch.compile's, in bf16 with fp32 weights and gradients."""

import argparse
import importlib.util
import statistics
import tempfile
import time
from pathlib import Path

from runs import WARM_UP_STEPS, write_random_tokens
from workloads import Workload

from sennit import Trainer, load_config

SHAPES = {
    "qwen2.5-1.5b": Workload(True, 28, 1536, 12, 2, 8960, 151936, 1024, 64),
    "tiny": Workload(True, 2, 32, 4, 2, 64, 256, 32, 8),
}
STEPS = WARM_UP_STEPS + 5


def time_sennit(w: Workload, micro_batch: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_random_tokens(folder / "tokens", w.vocab, (STEPS + 1) * w.batch * w.seq)
        keys = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")
        settings = {f"model.{key}": getattr(w, key) for key in keys} | {
            "run.dir": str(folder / "run"),
            "run.device": "cuda",
            "model.family": "qwen2",
            "model.tie_embeddings": True,
            "data.train": str(folder / "tokens"),
            "data.seq_len": w.seq,
            "train.steps": STEPS,
            "train.global_batch": w.batch,
            "train.micro_batch": micro_batch,
            "checkpoint.every": 0,
        }
        with Trainer(load_config(None, settings)) as trainer:
            print(trainer.summary)
            rates = [step.tokens_per_second for step in trainer]
    return statistics.median(rates[WARM_UP_STEPS:])


def time_pytorch(w: Workload, micro_batch: int, device: str) -> float:
    import torch
    from torch_peer import Model, loss_of

    with torch.device(device):
        model = Model(w)
        model.head.weight = model.embed.weight
        for block in model.blocks:
            for linear in (block.q, block.k, block.v):
                linear.bias = torch.nn.Parameter(torch.zeros(linear.out_features))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    @torch.compile
    def forward(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            return loss_of(model(tokens[:, :-1]), tokens[:, 1:]) * (micro_batch / w.batch)

    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        for tokens in torch.randint(w.vocab, (w.batch, w.seq + 1), device=device).split(
            micro_batch
        ):
            forward(tokens).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()  # waits for the step
        seconds.append(time.perf_counter() - start)
    return w.batch * w.seq / statistics.median(seconds[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--micro-batch", type=int, default=8, help="sequences; 8 suits 80 GB")
    arguments = parser.parse_args()
    w = SHAPES[arguments.shape]
    ours = time_sennit(w, arguments.micro_batch)
    print(f"Sennit: {ours:,.0f} tokens/s, {ours * w.flops_per_token / 1e12:.0f} TFLOP/s")
    if not (
        importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()
    ):
        print("PyTorch is not installed for CUDA, so there is nothing to compare with")
        return
    theirs = time_pytorch(w, arguments.micro_batch, "cuda")
    print(f"torch.compile: {theirs:,.0f} tokens/s. Sennit runs at {ours / theirs:.2f}x of that")


if __name__ == "__main__":
    main()
