"""Plans, for people to read."""

from collections.abc import Iterator

from sennit._core import format_bytes
from sennit.planner.plan import Plan

_UNITS = ((2 * 86400, 86400, "days"), (7200, 3600, "hours"), (120, 60, "min"), (1, 1, "s"))


def describe(plan: Plan) -> str:
    lines = [f"{title:<8}{text}" for title, text in _summary(plan)]
    if "search" in plan:
        lines = [*_ranking(plan["search"]), "", "The first of them:", *lines]
    return "\n".join(lines)


def _duration(seconds: float) -> str:
    size, unit = next((unit[1:] for unit in _UNITS if seconds >= unit[0]), (1e-3, "ms"))
    amount = seconds / size
    return f"{amount:,.0f} {unit}" if amount >= 100 else f"{amount:.3g} {unit}"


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


def _summary(plan: Plan) -> Iterator[tuple[str, str]]:
    layout = plan["layout"]
    yield "model", f"{plan['parameters']:,} parameters, {layout['precision']}"
    axes = ["pipeline", "data", *["context"] * (layout["context"] > 1), "tensor"]
    mesh = " x ".join(f"{axis} {layout[axis]}" for axis in axes)
    shards = f", state in {layout['shards']} shards" if layout["shards"] > 1 else ""
    yield "mesh", f"{mesh}{shards}, on {plan['cluster']}"
    if layout["context"] > 1:
        yield "context", f"keys and values by all-gather, {_transfers(plan, 'context')}"
    if layout["expert"] > 1:
        how = f"shared out over {layout['expert']} ranks, by {layout['expert_transfer']}"
        yield "experts", f"{how}, {_transfers(plan, 'expert')} if the load is even"
    yield (
        "batch",
        f"{layout['micro_batches']} x {layout['micro_batch']} sequences on each data rank",
    )
    for tier, size in plan["memory"].items():
        if size:
            parts = plan["memory_by_category"][tier].items()
            listed = ", ".join(f"{name} {format_bytes(part)}" for name, part in parts)
            yield tier, f"{format_bytes(size)} of {format_bytes(plan['room'][tier])}: {listed}"
    if not plan["fits"]:
        nearest = plan["nearest_fit"]
        remedy = f"it would with {' '.join(nearest)}" if nearest else "try more ranks"
        yield "warning", f"this does not fit; {remedy}"
    if plan["attention"]:
        yield "kernels", "; ".join(plan["attention"])
    speed = f"{_duration(plan['step_seconds'])}, {plan['tokens_per_second']:,.0f} tokens/s"
    yield "step", f"{speed}, model FLOPs utilisation {plan['model_flops_utilization']:.1%}"
    exposed = plan["exposed_communication_fraction"]
    yield "idle", f"bubble {plan['bubble_fraction']:.1%}, exposed communication {exposed:.1%}"
    if "islands" in plan:
        yield "islands", _exchanges(plan)
    if plan["steps"] is not None:
        yield "finish", f"{_duration(plan['total_seconds'])} for {plan['steps']:,} steps"
    if plan["unproven"]:
        yield "note", "times on GPUs are unproven: no plan has been held to a run on one"
    for advice in plan["advice"]:
        yield "advice", advice


def _ranking(rows: list[Plan]) -> Iterator[str]:
    yield f"{'step':>13}  {'tokens/s':>10}  {'MFU':>5}  {'bubble':>6}  {'device':>10}  overrides"
    for place, row in enumerate(rows, 1):
        yield (
            f"{place:>2}  {_duration(row['step_seconds']):>9}  {row['tokens_per_second']:>10,.0f}  "
            f"{row['model_flops_utilization']:>5.1%}  {row['bubble_fraction']:>6.1%}  "
            f"{format_bytes(row['memory']['device']):>10}  {' '.join(row['overrides'])}"
        )
