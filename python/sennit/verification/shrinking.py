"""A copy of a job that one CPU rank trains in seconds, and that still takes the job's paths."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sennit._core import SHAPE_LIMITS
from sennit.config import literal
from sennit.hf.settings import BY_LAYER
from sennit.models.shape import Shape
from sennit.verification.job import Job, Settings
from sennit.verification.teacher import write_teacher

# A model of up to this many parameters keeps its shape.
_SMALL_MODEL = 2_000_000
# Enough for ZeRO's windows to be used again within a step.
_LEAST_LAYERS = 4
_HIDDEN, _WIDEST_OWN_HIDDEN, _FFN, _VOCAB = 128, 512, 256, 320
_EXPERT_FFN = 64
# Several tiles of attention, unless the step would then have too many tokens for the one rank.
_LONGEST_SEQUENCE, _SHORTEST_SEQUENCE, _STEP_TOKENS = 256, 16, 8192
_END_TOKEN = 256  # of the tokenizer `bytes`


@dataclass(frozen=True)
class Sizes:
    shape: Shape
    seq_len: int
    micro_batch: int
    global_batch: int
    stage_layers: list[int]


def shrink(job: Job) -> Sizes:
    config, tensor = job.config, len(job.groups["tensor"])
    micro_batch, micro_batches = min(job.micro_batch, 2), job.micro_batches
    if not config["parallel.schedule"].lower().endswith(".csv"):
        # Enough to accumulate gradients, and for a pipeline to reach its steady state.
        micro_batches = min(micro_batches, 2 * len(job.groups["pipeline"]))
    global_batch = len(job.groups["data"]) * micro_batches * micro_batch

    chunks = 1 if len(job.groups["context"]) == 1 else 2 * len(job.groups["context"])
    seq_len = _LONGEST_SEQUENCE
    while seq_len > _SHORTEST_SEQUENCE and seq_len * global_batch > _STEP_TOKENS:
        seq_len //= 2
    seq_len = _round_up(min(seq_len, config["data.seq_len"]), job.grain * tensor * chunks)

    shape, stage_layers = job.shape, config["parallel.stage_layers"]
    if job.parameters > _SMALL_MODEL:
        shape = _narrowed(shape, tensor, job.grain, job.is_built_in)
        # The layers of a user's own model may all differ.
        if job.is_built_in and not job.names_layers:
            stage_layers = [min(layers, 2) for layers in stage_layers]
            least = max(_LEAST_LAYERS, job.stages, *_first_of_each_kind(job))
            layers = sum(stage_layers) or min(shape.layers, least)
            shape = replace(shape, layers=layers)
    if shape.experts:
        shape = _with_steady_routing(shape, len(job.groups["expert"]))
    # A window hides the same share of a sequence as it did.
    window = -(-shape.sliding_window * seq_len // config["data.seq_len"])
    shape = replace(
        shape,
        vocab=max(shape.vocab, _END_TOKEN + 1),
        max_positions=seq_len,
        sliding_window=window and max(window, 2),
        init_std=shape.hidden**-0.5,  # so that attention is far from uniform, and its faults show
    )
    return Sizes(shape, seq_len, micro_batch, global_batch, stage_layers)


def _first_of_each_kind(job: Job) -> list[int]:
    """How many layers it takes to reach each entry of a list such as `layer_types`."""
    patterns = [job.model.args.get(key, []) for key in BY_LAYER]
    return [pattern.index(kind) + 1 for pattern in patterns for kind in set(pattern)]


def _narrowed(shape: Shape, tensor: int, grain: int, is_built_in: bool) -> Shape:
    """A width keeps its remainder, so that what was unaligned or unevenly split still is."""
    heads, kv_heads = _fewest_heads(shape, tensor, grain)
    unit = max(8, grain)
    hidden, head_dim = min(shape.hidden, _HIDDEN + shape.hidden % unit), shape.head_dim
    if not is_built_in:  # its code may take either width from the other
        head_dim = (
            head_dim
            if grain > 1
            else min(head_dim, max(16, _WIDEST_OWN_HIDDEN // heads // 16 * 16))
        )
        hidden = heads * head_dim
    return replace(
        shape,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn=min(shape.ffn, _round_up(_FFN, unit * tensor) + shape.ffn % (unit * tensor)),
        expert_ffn=min(shape.expert_ffn, _EXPERT_FFN + shape.expert_ffn % 8),
        vocab=min(shape.vocab, _round_up(_VOCAB, 8 * tensor) + shape.vocab % (8 * tensor)),
    )


def _with_steady_routing(shape: Shape, ranks: int) -> Shape:
    """Each token takes every expert, since a rounding may tip any choice, and a gradient with it.

    There are two experts on each rank, or one where the model or a token's choices have no more.
    """
    most = SHAPE_LIMITS["experts_per_token"]
    experts = min(shape.experts, max(2 * ranks, 4) if 2 * ranks <= most else ranks)
    return replace(shape, experts=experts, experts_per_token=min(experts, most))


def _fewest_heads(shape: Shape, tensor: int, grain: int) -> tuple[int, int]:
    """Query and KV heads that are grouped, and split over the tensor ranks, as the model's are."""

    def stands_for(few: int, all_of_them: int) -> bool:
        left_out = all_of_them - few
        keeps_blocks = left_out * shape.head_dim % (grain * tensor) == 0
        return few >= min(all_of_them, max(tensor, 2)) and left_out % tensor == 0 and keeps_blocks

    group = shape.heads // shape.kv_heads
    return min(
        (kv_heads * size, kv_heads)
        for kv_heads in range(1, shape.kv_heads + 1)
        for size in range(min(group, 2), group + 1)
        if stands_for(kv_heads, shape.kv_heads) and stands_for(kv_heads * size, shape.heads)
    )


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def settings_of(job: Job, sizes: Sizes, folder: Path) -> Settings:
    """Of the copy, whose data `write_data` has put in `folder`."""
    is_chat = job.config["data.format"] != "tokens"
    return {
        "data.train": literal(folder / ("chats.jsonl" if is_chat else "tokens.npy")),
        "data.format": job.config["data.format"],
        "data.document_mask": job.config["data.document_mask"],
        "data.tokenizer": "bytes",
        "data.cache": literal(folder / "cache") if is_chat else None,
        "data.seq_len": sizes.seq_len,
        "distill.teacher": job.config["distill.teacher"] and literal(folder / "teacher"),
        "train.micro_batch": sizes.micro_batch,
        "train.global_batch": sizes.global_batch,
        "parallel.stage_layers": sizes.stage_layers,
        "parallel.overlap": job.overlaps,  # The copy's few rows would not be cut by themselves.
        # These change the numbers, and so cannot be held to one rank's.
        "parallel.compress": None,
        "islands": None,
        # These are sizes for the whole model.
        "parallel.window": None,
        "offload.host_memory": None,
    }


def write_data(job: Job, sizes: Sizes, steps: int, folder: Path) -> None:
    """Random documents, several to a sequence. Random chats add padding and uncounted tokens."""
    random = np.random.default_rng(job.config["run.seed"])
    count = steps * sizes.global_batch * sizes.seq_len + 1
    if job.config["distill.teacher"]:
        write_teacher(folder / "teacher", sizes.shape.vocab, len(job.groups["tensor"]), random)
    if job.config["data.format"] == "tokens":
        tokens = random.integers(sizes.shape.vocab, size=count, dtype=np.int32)
        tokens[random.random(count) < 3 / sizes.seq_len] = _END_TOKEN
        np.save(folder / "tokens.npy", tokens)
        return

    answers = ["completion"] if job.config["data.format"] == "chat" else ["chosen", "rejected"]

    def text() -> str:
        length = random.integers(max(1, sizes.seq_len // (len(answers) * 2 + 1))) + 1
        return random.integers(33, 127, length, np.uint8).tobytes().decode()

    with (folder / "chats.jsonl").open("w") as chats:
        for _ in range(3 * steps * sizes.global_batch):
            print(json.dumps({name: text() for name in ("prompt", *answers)}), file=chats)
