"""What a second, forward-only copy of a Trainer's model takes from that Trainer's config."""

from sennit.blueprint import Blueprint
from sennit.config import Config, literal
from sennit.inference.frozen import FrozenModel

DEVICE_KEYS = ("run.device", "run.precision", "run.fp8_scaling", "run.threads", "run.deterministic")
LAYOUT_KEYS = (
    *(f"parallel.{key}" for key in ("tensor", "pipeline", "context", "expert", "expert_transfer")),
    *("parallel.zero", "parallel.shard_group", "parallel.window"),
    *("parallel.overlap", "parallel.two_level", "parallel.keep_in_node"),
)


def frozen_model(config: Config, blueprint: Blueprint) -> FrozenModel:
    return FrozenModel.of_blueprint("the model", blueprint, config["data.format"] != "tokens")


def settings_of(config: Config, keys: tuple[str, ...]) -> dict[str, object]:
    """Its weights lie in the same tier."""
    settings = {
        key: config[key] for key in (*keys, "offload.parameters") if config[key] is not None
    }
    folders = config["offload.dir"]
    folders = [folders] if isinstance(folders, str) else folders
    return settings | {"offload.dir": [literal(each) for each in folders]}
