"""A loop of one's own: batches are made on the fly, and teach a small Llama to reverse digits.

python examples/own_loop.py
mpirun -n 2 python examples/own_loop.py
"""

import numpy as np

import sennit

DIGITS, SEPARATOR, BATCH = 4, 10, 32


def make_batch(step: int) -> tuple[np.ndarray, np.ndarray]:
    """Sequences like 3 1 4 1 | 1 4 1 3. A step's batch is the same on any number of ranks."""
    digits = np.random.default_rng(step).integers(10, size=(BATCH, DIGITS))
    sequences = np.hstack([digits, np.full((BATCH, 1), SEPARATOR), digits[:, ::-1]])
    tokens, targets = sequences[:, :-1], sequences[:, 1:].copy()
    targets[:, :DIGITS] = -100  # Only the answer counts.
    return tokens, targets


config = sennit.load_config(
    overrides={
        "run.dir": "runs/reverse",
        "model": {"family": "llama", "layers": 2, "hidden": 32, "heads": 4, "ffn": 64, "vocab": 11},
        "data.seq_len": 2 * DIGITS,
        "train": {"steps": 300, "global_batch": BATCH},
        "optimizer": {"lr": 0.01, "warmup_steps": 30},
    }
)

with sennit.Trainer(config) as trainer:
    # A run that was interrupted goes on from its checkpoint.
    for step in range(trainer.steps_done, trainer.last_step):
        share = slice(trainer.data_rank, None, trainer.data_ranks)
        tokens, targets = make_batch(step)
        result = trainer.step(tokens[share], targets[share])
        if trainer.rank == 0 and result.step % 50 == 0:
            print(f"step {result.step}: loss {result.loss:.4f}")
