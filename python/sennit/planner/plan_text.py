"""Plans, for people to read."""

from collections.abc import Iterator

from sennit._core import format_bytes
from sennit.planner.plan import Plan

_UNITS = ((2 * 86400, 86400, "days"), (7200, 3600, "hours"), (120, 60, "min"), (1, 1, "s"))


def describe(plan: Plan) -> str:
    lines = [f"{title:<12}{text}" for title, text in _summary(plan)]
    if "search" in plan:
        lines = [*_ranking(plan["search"]), "", *_reasons(plan), "", *lines]
    return "\n".join(lines)


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _rounded(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def _duration(seconds: float) -> str:
    size, unit = next((unit[1:] for unit in _UNITS if seconds >= unit[0]), (1e-3, "ms"))
    return f"{_rounded(seconds / size)} {unit}"


def _transfers(plan: Plan, axis: str) -> str:
    return f"{_duration(plan['transfer_seconds'].get(axis, 0))} of transfers a step"


def _exchanges(plan: Plan) -> str:
    islands = plan["islands"]
    moved = f"{format_bytes(islands['round_bytes'])} every {islands['every']:,} steps"
    traffic = f"each of {islands['count']} such jobs writes and reads {moved}"
    if (seconds := islands["exchange_seconds"]) is None:
        return f"{traffic}; the time for that needs links.storage in the cluster file"
    idle = f"{plan['islands_idle_fraction']:.1%} of the time"
    return f"{traffic}, in {_duration(seconds)}, and idles {idle}"


def _layout(plan: Plan) -> Iterator[tuple[str, str]]:
    layout = plan["layout"]
    axes = [axis for axis in ("pipeline", "data", "context", "tensor") if layout[axis] > 1]
    mesh = " x ".join(f"{axis} {layout[axis]}" for axis in axes)
    shards = f", ZeRO over {layout['shards']} ranks" if layout["shards"] > 1 else ""
    ranks = f"{_count(plan['ranks'], 'rank', 'ranks')} of {plan['cluster']}"
    yield "layout", f"{ranks}: {mesh}{shards}" if axes else ranks
    if layout["context"] > 1:
        yield "context", f"keys and values by all-gather, {_transfers(plan, 'context')}"
    if layout["expert"] > 1:
        how = (
            f"split over {layout['expert']} ranks, with tokens sent by {layout['expert_transfer']}"
        )
        yield "experts", f"{how}, {_transfers(plan, 'expert')} if the load is even"
    micro_batches = _count(layout["micro_batches"], "micro-batch", "micro-batches")
    sequences = _count(layout["micro_batch"], "sequence", "sequences")
    yield "batch", f"{micro_batches} of {sequences} on each data-parallel rank"


def _memory(plan: Plan) -> Iterator[tuple[str, str]]:
    for tier, size in plan["memory"].items():
        if size:
            parts = plan["memory_by_category"][tier].items()
            listed = ", ".join(f"{name} {format_bytes(part)}" for name, part in parts)
            used = f"{format_bytes(size)} of {format_bytes(plan['room'][tier])} a rank"
            yield tier, f"{used}: {listed}"
    yield "node", f"{format_bytes(plan['host_memory_per_node'])} of host memory for all its ranks"
    yield "checkpoint", format_bytes(plan["checkpoint_bytes"])
    if not plan["fits"]:
        nearest = plan["nearest_fit"]
        remedy = f"it would with {' '.join(nearest)}" if nearest else "try more ranks"
        yield "warning", f"this does not fit; {remedy}"


def _times(plan: Plan) -> Iterator[tuple[str, str]]:
    speed = f"{_duration(plan['step_seconds'])}, {plan['tokens_per_second']:,.0f} tokens/s"
    yield "step", f"{speed}, model FLOPs utilisation {plan['model_flops_utilization']:.1%}"
    bubble = f"{plan['bubble_fraction']:.1%} of a step in the pipeline bubble"
    yield "idle", f"{bubble}, {plan['exposed_communication_fraction']:.1%} waiting for transfers"
    if "islands" in plan:
        yield "islands", _exchanges(plan)
    if plan["steps"] is not None:
        run = f"{_duration(plan['total_seconds'])} for {_count(plan['steps'], 'step', 'steps')}"
        hours = plan["gpu_hours"]
        yield "finish", run if hours is None else f"{run}, {_rounded(hours)} GPU-hours"
    error = plan["expected_error"]
    spread = (
        f"times are typically off by {error['median']:.0%}, and 1 in 10 by over {error['p90']:.0%}"
    )
    basis = (
        "judging by other trainers' published runs"
        if plan["unproven"]
        else "if the machine is calibrated and idle"
    )
    yield "error", f"{spread}, {basis}"
    if plan["unproven"]:
        yield (
            "note",
            "times on GPUs are unproven: no plan has been compared with a Sennit run on one",
        )


def _summary(plan: Plan) -> Iterator[tuple[str, str]]:
    yield "model", f"{plan['parameters']:,} parameters, {plan['layout']['precision']}"
    yield from _layout(plan)
    yield from _memory(plan)
    if plan["attention"]:
        yield "kernels", "; ".join(plan["attention"])
    yield from _times(plan)
    for advice in plan["advice"]:
        yield "advice", advice


def _ranking(rows: list[Plan]) -> Iterator[str]:
    line = "{:>2}  {:>8}  {:>5}  {:>10}  {:>10}  {:>10}  {}".format
    yield line("", "step", "MFU", "slow links", "device", "host", "overrides")
    for place, row in enumerate(rows, 1):
        yield line(
            place,
            _duration(row["step_seconds"]),
            f"{row['model_flops_utilization']:.1%}",
            _duration(row["slow_links_step_seconds"]),
            *(format_bytes(row["memory"][tier]) for tier in ("device", "host")),
            " ".join(row["overrides"]),
        )


def _reasons(plan: Plan) -> Iterator[str]:
    yield '"slow links" is the step time if every link is half as fast.'
    if plan["fixed"]:
        yield f"Kept as given: {', '.join(plan['fixed'])}."
    yield "Run row 1, the simplest layout within 5% of the best mean of the two times. Its plan:"
