"""`sennit batch`: what one step trains on."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from sennit._core import (
    Checkpoint,
    Refusal,
    TrainingData,
    continued_run,
    count_samples,
    first_sample_of_island,
)
from sennit.batches import IGNORED
from sennit.config import Config
from sennit.data.sources import agreed_tokenizer, paths_in, tokenize
from sennit.data.tokenizer import Tokenizer
from sennit.hf.folder import find_folder
from sennit.saved import open_checkpoint


class _Step(NamedTuple):
    number: int
    positions: range
    """In the order of all the run's samples."""
    draws: list[range]
    """In the order of each source's own."""


def show_batch(config: Config, step: int) -> Iterator[str]:
    """The lines to print."""
    key = "model.pretrained" if config["model.pretrained"] else "model.config"
    folder = find_folder(config[key], key, with_weights=False) if config[key] else None
    adapter = config["lora.adapter"] and find_folder(config["lora.adapter"], "lora.adapter", False)
    tokenizer = agreed_tokenizer(config, adapter, folder)
    data = TrainingData(config._core, tokenize(config, tokenizer, training=True))
    paths = paths_in(config["data.train"])
    (_, positions, draws), basis = _locate(config, data, step)
    if len(draws) != len(paths):
        raise Refusal(
            f"step {step} was trained on {len(draws)} sources, but data.train has {len(paths)}; "
            "give the data.train of that step"
        )

    yield f"step {step}: samples {positions[0]} to {positions[-1]} of {', '.join(paths)}"
    yield f"{basis}; the data, seq_len, shuffle and seed are taken from this config"
    if any(first <= step <= last for first, last in config["data.skip_steps"]):
        yield "data.skip_steps skips this step"
    if config["data.format"] == "preference":
        yield "each sample has its chosen answer first, and then its rejected one"
    show = _show_documents if config["data.format"] == "tokens" else _show_conversations
    for source, own in enumerate(draws):
        for draw in own:
            epoch, place, tokens, targets = data.read(source, draw, config["data.seq_len"])
            yield ""
            yield f"sample {draw} (epoch {epoch + 1}, {place})"
            if tokenizer is None:
                yield " ".join(map(str, [*tokens, targets[-1]]))
            else:
                yield from show(tokenizer, tokens, targets)


# Text is quoted, so that it is one line and cannot steer the terminal.
def _show_documents(
    tokenizer: Tokenizer, tokens: Sequence[int], targets: Sequence[int]
) -> Iterator[str]:
    for is_end, run in groupby([*tokens, targets[-1]], lambda token: token == tokenizer.eos_id):
        if not is_end:
            yield repr(tokenizer.decode(list(run)))


def _show_conversations(
    tokenizer: Tokenizer, tokens: Sequence[int], targets: Sequence[int]
) -> Iterator[str]:
    prompt: list[int] = []
    last = IGNORED
    for counts, run in groupby(zip(tokens, targets, strict=True), lambda pair: pair[1] != IGNORED):
        inputs, answer = zip(*run, strict=True)
        if counts:
            # The prompt's last token predicts the answer's first, and a later prompt starts on the
            # last answer's end.
            prompt.append(inputs[0])
            prompt = prompt[1:] if prompt[0] == last else prompt
            yield f"prompt {tokenizer.decode(prompt, special=True)!r}"
            yield f"answer {tokenizer.decode(answer, special=True)!r}"
            last = answer[-1]
        else:
            prompt = list(inputs)


def _locate(config: Config, data: TrainingData, number: int) -> tuple[_Step, str]:
    """The step's samples, and how they are known."""
    size = count_samples(config._core, number - 1, number)
    known, end = 0, 0
    for log, logged in _history(config, number):
        if logged.number == number:
            return logged, f"as {log} records"
        if logged.number < number:
            known, end = logged.number, logged.positions.stop
    first = end + count_samples(config._core, known, number - 1)
    if config["islands.count"] > 1:
        if config["islands.index"] is None:
            raise Refusal("each island has a batch of its own; set islands.index to choose one")
        first = first_sample_of_island(config._core, number)
    draws = data.foresee(_resumed_from(config, number), first, size)
    start = f"goes on from step {known}" if known else "starts at the first sample"
    batches = "the config's batches" if config["train.batch_schedule"] else f"batches of {size}"
    basis = f"no log has this step, so this assumes that the run {start}, in {batches}"
    return _Step(number, range(first, first + size), [range(*ends) for ends in draws]), basis


def _origin(config: Config) -> Checkpoint | None:
    """What the run branches from."""
    branches = config["checkpoint.load"] and not config["checkpoint.load_only"]
    return open_checkpoint(config["checkpoint.load"]) if branches else None


def _resumed_from(config: Config, number: int) -> Checkpoint | None:
    """It tells how far each source is read, whatever the blend was until then."""
    run = continued_run(config._core)
    checkpoint = None if run is None else open_checkpoint(run)
    return checkpoint if checkpoint is not None and checkpoint.step < number else None


def _history(config: Config, number: int) -> Iterator[tuple[Path, _Step]]:
    """The run's logged steps. Those of the run that it branches from come first, if needed."""
    own = Path(config._job_dir, "metrics.jsonl")
    first = next((step.number for step in _logged_steps(own)), math.inf)
    if number < first and (origin := _origin(config)):
        log = Path(origin.path).parents[1] / own.name
        yield from ((log, step) for step in _logged_steps(log) if step.number <= origin.step)
    yield from ((own, step) for step in _logged_steps(own))


def _logged_steps(log: Path) -> Iterator[_Step]:
    if not log.exists():
        return
    try:
        with log.open("rb") as lines:
            most = 64 << 20
            while line := lines.readline(most + 1):
                if len(line) > most:
                    raise ValueError("a line has over 64 MiB, so the log is damaged; remove it")
                entry = json.loads(line) if line.endswith(b"\n") else {}  # a live run's last
                match entry:
                    case {"step": int(step), "first_sample": int(first), "samples": int(count)}:
                        pairs = entry.get("sources", [[first, count]])
                        draws = [range(begin, begin + size) for begin, size in pairs]
                        yield _Step(step, range(first, first + count), draws)
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(f"cannot read {log}: {error}") from None
