"""`sennit explain`: the program that one rank would run."""

from sennit import _core
from sennit.blueprint import make_blueprint
from sennit.config import Config
from sennit.planner.plan import check_ranks, read_table


def explain(config: Config, ranks: int, node_ranks: int | None, rank: int) -> None:
    check_ranks(ranks)
    if rank >= ranks:
        raise _core.Refusal(f"--rank is {rank}, but the job's ranks are 0 to {ranks - 1}")
    model = make_blueprint(config, None, weights=False, runs=False).model
    device = config["run.device"]
    on_gpus = device == "cuda" or (device != "cpu" and _core.host_gpus() > 0)
    sharers = min(node_ranks or ranks, ranks)
    _core.explain(config._core, model, read_table(config), on_gpus, ranks, sharers, rank, print)
