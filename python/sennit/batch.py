"""`sennit batch`: what one step trains on."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from sennit._core import Checkpoint, Refusal, TrainingSamples
from sennit.config import Config
from sennit.tokenizer import load_tokenizer, tokenizer_of_data


def show_batch(config: Config, step: int) -> Iterator[str]:
    """The lines to print."""
    samples = TrainingSamples(config._core)
    name = config["data.tokenizer"] or tokenizer_of_data(config["data.train"])
    tokenizer = load_tokenizer(name) if name else None
    positions, basis = _locate(config, step)

    yield f"step {step}: samples {positions[0]} to {positions[-1]} of {config['data.train']}"
    yield f"{basis}; the data, seq_len, shuffle and seed are taken from this config"
    if any(first <= step <= last for first, last in config["data.skip_steps"]):
        yield "data.skip_steps passes over this step"
    for position in positions:
        tokens = samples.read(position, config["data.seq_len"])
        yield ""
        yield (
            f"sample {position} (epoch {position // samples.per_epoch + 1}, "
            f"from token {samples.first_token(position)})"
        )
        if tokenizer is None:
            yield " ".join(map(str, tokens))
            continue
        documents: list[list[int]] = [[]]
        for token in tokens:
            if token == tokenizer.eos_id:
                documents.append([])
            else:
                documents[-1].append(token)
        # Quoted, so that a document is one line and cannot steer the terminal.
        yield from (repr(tokenizer.decode(document)) for document in documents if document)


def _locate(config: Config, step: int) -> tuple[range, str]:
    """The step's positions in the order of the samples, and how they are known."""
    size = config["train.global_batch"]
    known, end = 0, 0
    for log, logged, positions in _history(config, step):
        if logged == step:
            return positions, f"as {log} records"
        if logged < step:
            known, end = logged, positions.stop
    first = end + (step - known - 1) * size
    start = f"goes on from step {known}" if known else "starts at the first sample"
    basis = f"no log has this step, so this assumes that the run {start}, in batches of {size}"
    return range(first, first + size), basis


def _history(config: Config, step: int) -> Iterator[tuple[Path, int, range]]:
    """The run's logged steps. Those of the run that it branches from come first, if needed."""
    own = Path(config["run.dir"], "metrics.jsonl")
    first, _ = next(_logged_steps(own), (math.inf, None))
    if step < first and config["checkpoint.load"] and not config["checkpoint.load_only"]:
        origin = Checkpoint(config["checkpoint.load"])
        log = Path(origin.path).parents[1] / own.name
        yield from ((log, *entry) for entry in _logged_steps(log) if entry[0] <= origin.step)
    yield from ((own, *entry) for entry in _logged_steps(own))


def _logged_steps(log: Path) -> Iterator[tuple[int, range]]:
    if not log.exists():
        return
    try:
        with log.open("rb") as lines:
            for line in lines:
                match json.loads(line) if line.endswith(b"\n") else None:  # a live run's last
                    case {"step": int(step), "first_sample": int(first), "samples": int(count)}:
                        yield step, range(first, first + count)
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot read {log}: {error}") from None
