"""`sennit plan`: a run's memory and step time, from a simulation of its program."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sennit import _core
from sennit._core import Refusal
from sennit.blueprint import make_blueprint
from sennit.config import Config
from sennit.data.sources import tokenize
from sennit.data.tokenizer import Tokenizer
from sennit.output import warn

_SHIPPED = Path(__file__).with_name("clusters")
_LAYOUTS_SHOWN = 10
_MOST_RANKS = 1 << 20
_MIB = 1 << 20
# The median and the 90th percentile of a step time's error, as docs/planning.md measures them.
_GPU_ERROR = {"median": 0.08, "p90": 0.29}
_CPU_ERROR = {"median": 0.035, "p90": 0.08}

Plan = dict[str, Any]


def load_for_planning(path: str, overrides: Sequence[str]) -> Config:
    """A plan reads no data, so the variables in the data's paths need not be set."""
    try:
        return Config(_core.load_config(path, overrides))
    except Refusal:
        unset = [f"{key}=null" for key in ("data.train", "data.validation", "run.dir")]
        return Config(_core.load_config(path, [*overrides, *unset]))


def predict(config: Config, ranks: int, cluster: str | None = None, trace: bool = False) -> Plan:
    """What `sennit plan --json` prints, and with `trace` the simulated step under "trace".

    `cluster` is a shipped name or a file. Without one, this machine is measured.
    """
    planner, common = _open(config, ranks, cluster)
    prediction, events = planner.predict(trace)
    plan = _complete(config, common, prediction) | common
    if not plan["fits"]:
        plan["nearest_fit"] = planner.nearest_fit()
    if trace:
        plan["trace"] = json.loads(events)
    return plan


def search(
    config: Config, ranks: int, cluster: str | None = None, given: Sequence[str] = ()
) -> Plan:
    """The plan of the layout to run, with it and its rivals under "search".

    The keys that the overrides in `given` have set in the config stay as they are.
    """
    planner, common = _open(config, ranks, cluster)
    fixed = planner.fixed_keys(given)
    rows = [
        _complete(config, common, prediction) | {"overrides": overrides}
        for overrides, prediction in planner.search(_LAYOUTS_SHOWN, fixed)
    ]
    if not rows:
        planner.predict(False)  # if the job is refused as it stands, that says more
        remedies = ["raise --ranks"]
        if fixed:
            remedies.append(f"let the search vary {', '.join(sorted(fixed))}, now fixed")
        if not config["offload.dir"]:
            remedies.append("set offload.dir to let NVMe be tried")
        raise Refusal(
            f"no layout of this model fits on {ranks} rank{'s' * (ranks > 1)} of "
            f"{common['cluster']}; {', or '.join(remedies)}"
        )
    return rows[0] | common | {"fixed": sorted(fixed), "search": rows}


def _open(config: Config, ranks: int, name: str | None) -> tuple[_core.Planner, Plan]:
    """The planner, and what all of its plans have in common."""
    check_ranks(ranks)
    blueprint = make_blueprint(config, None, weights=False, runs=False)
    for warning in blueprint.warnings:
        warn(warning)
    table = read_table(config)
    if name is None:
        from sennit.planner.calibrate import measure_quickly

        name = "this machine"
        cluster = _core.Cluster(measure_quickly(config, ranks), name)
    else:
        cluster = _core.Cluster(read_cluster(name), name)
    planner = _core.Planner(config._core, blueprint.model, ranks, table, cluster)
    common: Plan = {
        "cluster": name,
        "ranks": ranks,
        "parameters": planner.parameters,
        "steps": _count_steps(config, blueprint.tokenizer),
    }
    if (count := config["islands.count"]) > 1:
        # An island writes its own change, and reads the others'.
        moved, bandwidth = count * planner.change_bytes(), cluster.storage_bandwidth(ranks)
        common["islands"] = {
            "count": count,
            "every": config["islands.every"],
            "round_bytes": moved,
            "exchange_seconds": moved / bandwidth if bandwidth else None,
        }
    return planner, common


def check_ranks(ranks: int) -> None:
    if ranks > _MOST_RANKS:
        raise Refusal(f"--ranks is {ranks}, and the most that can be planned is {_MOST_RANKS}")


def read_table(config: Config) -> bytes:
    """The schedule's file, if it has one."""
    schedule = config["parallel.schedule"]
    is_file = schedule.lower().endswith(".csv")
    return _read(Path(schedule), 64, "parallel.schedule") if is_file else b""


def read_cluster(name: str) -> bytes:
    shipped = {file.stem: file for file in sorted(_SHIPPED.glob("*.yaml"))}
    hint = f"--cluster, which takes a file or one of {', '.join(shipped)}"
    return _read(shipped.get(name.lower(), Path(name)), 1, hint)


def _read(file: Path, most_mib: int, setting: str) -> bytes:
    try:
        with file.open("rb") as stream:
            text = stream.read(most_mib * _MIB + 1)
    except OSError as error:
        raise Refusal(f"cannot read {file}: {error.strerror}; check {setting}") from None
    if len(text) > most_mib * _MIB:
        raise Refusal(f"{file} is over {most_mib} MiB; check {setting}")
    return text


def _complete(config: Config, common: Plan, prediction: Plan) -> Plan:
    seconds, steps = prediction["step_seconds"], common["steps"]
    plan = {
        "step_seconds": seconds,
        "tokens_per_second": config["train.global_batch"] * config["data.seq_len"] / seconds,
        "total_seconds": steps and steps * seconds,
    }
    if (exchange := common.get("islands", {}).get("exchange_seconds")) is not None:
        idle = max(exchange - config["islands.delay"] * seconds, 0) / config["islands.every"]
        plan["islands_idle_fraction"] = idle / (idle + seconds)
        plan["total_seconds"] = steps and steps * (seconds + idle)
    on_gpus, total = prediction["unproven"], plan["total_seconds"]
    gpus = common["ranks"] * config["islands.count"]
    plan["gpu_hours"] = total * gpus / 3600 if on_gpus and total is not None else None
    plan["expected_error"] = dict(_GPU_ERROR if on_gpus else _CPU_ERROR)
    return plan | prediction


def _count_steps(config: Config, tokenizer: Tokenizer | None) -> int | None:
    """None for a length in epochs of data that is not at hand."""
    if config["train.epochs"] is None:
        return _core.count_steps(config._core, None)
    try:
        data = _core.TrainingData(config._core, tokenize(config, tokenizer, training=True))
    except _core.Error:
        return None
    return _core.count_steps(config._core, data)
