"""The speeds of the job's kernels and collectives, at its real sizes where they fit."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sennit import _core
from sennit.blueprint import make_blueprint
from sennit.config import Config
from sennit.planner.fitting import Sample
from sennit.verification.job import ONE_RANK, Job
from sennit.verification.shrinking import Sizes

_MIB = 1 << 20
_ROUNDS = 3
_SMALLEST_SHARE = 0.02
# A weight, its gradient and its moments, and as much again for the activations.
_BYTES_PER_PARAMETER = 36


@dataclass(frozen=True)
class _Limits:
    """What can be timed in a few seconds."""

    parameters: int
    tokens: int
    vocab: int
    message_bytes: int


_ON_GPU = _Limits(parameters=1 << 31, tokens=8192, vocab=32768, message_bytes=128 * _MIB)
_ON_CPU = _Limits(parameters=1 << 25, tokens=512, vocab=4096, message_bytes=8 * _MIB)


@dataclass
class Cost:
    """Of all the launches of one kernel."""

    launches: int = 0
    flops: float = 0
    size: float = 0
    seconds: float = 0

    @property
    def speed(self) -> str:
        if self.flops == 0:
            return f"{self.size / self.seconds / 1e9:,.1f} GB/s"
        speed = self.flops / self.seconds
        return f"{speed / 1e12:,.1f} TFLOP/s" if speed >= 1e12 else f"{speed / 1e9:,.1f} GFLOP/s"


def time_kernels(calibrator: _core.Calibrator, config: Config) -> dict[str, Cost]:
    """The kernels of a step on one rank, by name, the costliest first. Called by every rank."""
    model = make_blueprint(config, None).model
    costs: dict[str, Cost] = defaultdict(Cost)
    for sample in map(Sample._make, calibrator.time_kernels(model, config._core, _ROUNDS)):
        cost = costs[sample.kernel]
        cost.launches += 1
        cost.flops += sample.flops
        cost.size += sample.size
        cost.seconds += statistics.median(sample.seconds)
    return dict(sorted(costs.items(), key=lambda item: -item[1].seconds))


def describe_speeds(job: Job, copy: Sizes) -> Iterator[tuple[str, str]]:
    """Lines with their titles. Called by every rank."""
    calibrator = _core.Calibrator(job.config._core)
    limits = _ON_GPU if job.on_gpu else _ON_CPU
    config, subject = _choose_subject(job, copy, limits, calibrator.device_memory)
    costs = time_kernels(calibrator, config)
    total = sum(cost.seconds for cost in costs.values())
    yield "kernels", f"of {subject}, unsplit, on all ranks at once"
    if job.on_gpu:
        yield "", calibrator.description
    for name, cost in costs.items():
        if cost.seconds >= _SMALLEST_SHARE * total:
            yield "", f"{name:<28}{cost.seconds / total:>4.0%} of the time{cost.speed:>18}"

    # A layer's gradients are the usual message.
    size = min(4 * job.parameters // job.shape.layers, limits.message_bytes)
    for axis, ranks in job.groups.items():
        if len(ranks) > 1:
            yield "links", f"{axis}, {len(ranks)} ranks, {_time_group(calibrator, ranks, size)}"


def _choose_subject(job: Job, copy: Sizes, limits: _Limits, memory: int) -> tuple[Config, str]:
    """One real layer, where all ranks have the memory and the time for it; or else the copy."""

    def step_of(sizes: Sizes) -> Config:
        batch = {"train.global_batch": sizes.micro_batch, "train.micro_batch": sizes.micro_batch}
        data = {"data.seq_len": sizes.seq_len, "dpo": None, "distill": None}
        return job.derive(sizes.shape, ONE_RANK, batch, data)

    # Patterns, and a user's own code, may count on layers that would be missing.
    if job.names_layers or (job.model.args and not job.is_built_in):
        return step_of(copy), "the shrunken copy"
    seq_len = min(job.config["data.seq_len"], limits.tokens)
    sequences = min(job.micro_batch, limits.tokens // seq_len)
    shape = replace(job.shape, layers=1, vocab=min(job.shape.vocab, limits.vocab))
    config = step_of(Sizes(shape, seq_len, sequences, sequences, []))
    parameters = _core.count_parameters(make_blueprint(config, None).model)
    least_memory = min(map(int, _core.all_gather(str(memory))))
    if parameters <= min(limits.parameters, least_memory // _BYTES_PER_PARAMETER):
        return config, f"one real layer and a head on {sequences} x {seq_len} tokens"
    return step_of(replace(copy, shape=replace(copy.shape, layers=1))), "one shrunken layer"


def _time_group(calibrator: _core.Calibrator, ranks: list[int], size: int) -> str:
    """As bus bandwidth: the bytes that a rank takes in, over the slowest rank's time."""
    moved = size * (1 - 1 / len(ranks))
    gather, scatter = (
        _slowest(calibrator.time_collective(sums, ranks, size, 4)) for sums in (False, True)
    )
    latency = _slowest(calibrator.time_collective(False, ranks, 4 * len(ranks), 16))
    return (
        f"{_core.format_bytes(size)}: all-gather {moved / gather / 1e9:,.2f} GB/s, "
        f"reduce-scatter {moved / scatter / 1e9:,.2f} GB/s; latency {latency * 1e6:,.0f} us"
    )


def _slowest(seconds: float) -> float:
    return max(map(float, _core.all_gather(repr(seconds))))
