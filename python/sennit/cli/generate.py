"""`sennit generate`: a sample from a checkpoint, as a sanity check."""

import json
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sennit._core import Checkpoint, Refusal, Sampler
from sennit.config import load_config
from sennit.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_from_files
from sennit.description import Description
from sennit.models.families import FAMILIES, find_family
from sennit.nn.tracing import trace


def generate(
    run: str,
    prompt: str,
    *,
    tokens: int,
    temperature: float,
    top_k: int,
    seed: int,
    family: str | None,
    tokenizer_name: str | None,
) -> Iterator[str]:
    """The prompt and then what follows it, a piece at a time."""
    checkpoint = Checkpoint(run)
    described = Description.from_json(checkpoint.model)
    if described.family is None or described.shape is None:
        raise Refusal(f"{checkpoint.path} is of a model that was built in a script, not a config")
    if family is None and described.family not in FAMILIES:
        # A checkpoint is data, and never chooses code to run.
        raise Refusal(f"this model is defined by a file; pass --model {described.family} to run it")
    tokenizer = _tokenizer(checkpoint, tokenizer_name)
    ids = tokenizer.encode(prompt) or ([] if tokenizer.eos_id is None else [tokenizer.eos_id])
    if not ids:
        raise Refusal("the prompt is empty, and the tokenizer has no token to begin with")

    context = min(described.shape.max_positions, len(ids) + tokens)
    settings = {"data.seq_len": context, "train.global_batch": 1, "train.steps": 1}
    model = find_family(family or described.family).build(described.shape, described.args)
    config = load_config(None, {**settings, "run.precision": "fp32"})
    sampler = Sampler(config._core, trace(model, context, 0, described.adapters), checkpoint)

    dice, shown = np.random.default_rng(seed), ""
    for _ in range(tokens):
        logits = sampler.next_logits(ids[-context:])[: tokenizer.vocab_size]
        if not np.isfinite(logits).all():
            raise Refusal(f"{checkpoint.path} gives logits that are not finite")
        ids.append(_draw(logits, temperature, top_k, dice))
        if ids[-1] == tokenizer.eos_id:
            break
        # A character may span tokens, so text is held back until it decodes.
        if not (text := tokenizer.decode(ids)).endswith("\ufffd"):
            yield text[len(shown) :]
            shown = text
    yield tokenizer.decode(ids)[len(shown) :]


def _tokenizer(checkpoint: Checkpoint, name: str | None) -> Tokenizer:
    if name is not None:
        return load_tokenizer(name)
    saved = json.loads(checkpoint.tokenizer)
    if saved is None:
        raise Refusal(f"{checkpoint.path} names no tokenizer; give one with --tokenizer")
    return tokenizer_from_files(saved["name"], checkpoint.attachments)


def _draw(
    logits: NDArray[np.float32], temperature: float, top_k: int, dice: np.random.Generator
) -> int:
    likeliest = np.argsort(-logits, kind="stable")[:top_k]
    # The largest of the logits plus Gumbel noise is a draw from their softmax.
    noise = temperature * dice.gumbel(size=len(likeliest))
    return int(likeliest[np.argmax(logits[likeliest] + noise)])
