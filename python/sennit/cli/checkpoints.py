"""`sennit checkpoints`: what a run has saved, as this node sees it."""

import sys
from pathlib import Path

from sennit import _core
from sennit.config import read_config


def _local_dir(run_dir: str) -> str | None:
    resolved = Path(run_dir, "config.yaml")
    if not resolved.exists():
        return None
    try:
        local = read_config(str(resolved))["checkpoint.local"]
    except _core.Refusal as refusal:
        print(f"sennit: checkpoint.local is not listed: {refusal}", file=sys.stderr)
        return None
    return str(local["dir"]) if local else None


def _remarks(report: _core.StepReport, verified: bool) -> str:
    remarks = ["milestone"] if report.is_milestone else []
    if report.shards_here < report.shards:
        remarks.append(f"{report.shards_here} of {report.shards} shards here")
    if report.faults or verified:
        remarks.append("DAMAGED" if report.faults else "verified")
    return f"  ({', '.join(remarks)})" if remarks else ""


def list_checkpoints(run_dir: str, verify: bool) -> None:
    if not Path(run_dir).is_dir():
        raise _core.Refusal(f"{run_dir} is not a directory; name the run.dir of a run")
    reports = _core.inspect_steps(run_dir, _local_dir(run_dir), verify)
    if not reports:
        print(f"{run_dir} holds no checkpoint")
        return
    print(f"{'step':>10}  {'level':<6}  {'size':>10}  path")
    for report in reports:
        row = f"{report.step:>10}  {report.level:<6}  {report.size:>10}  {report.path}"
        print(row + _remarks(report, verify), flush=True)
    if faults := [fault for report in reports for fault in report.faults]:
        raise _core.Error("\n  ".join(["some checkpoints are damaged:", *faults]))
