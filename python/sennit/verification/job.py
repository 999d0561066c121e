"""The job that is verified, and configs that are derived from its own."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from sennit import _core
from sennit.blueprint import make_blueprint
from sennit.config import Config, literal, load_config
from sennit.description import Description
from sennit.job import together
from sennit.models.families import FAMILIES
from sennit.models.shape import Shape, keys_of
from sennit.planner.plan import read_table

Settings = dict[str, object]

# A derived run reads, writes and reports to none of the job's own places.
_DETACHED: Settings = dict.fromkeys(
    ("data", "checkpoint", "log", "debug.trace_steps", "train.batch_schedule", "lora.adapter")
)
# In the copy each token takes every expert, so its experts are one group.
_SMALL_ARGS = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 128}
_SMALL_ARGS |= {"kv_lora_rank": 128, "shared_expert_intermediate_size": 256}
ONE_RANK: Settings = dict.fromkeys(("parallel", "offload", "debug"))


@dataclass(frozen=True)
class Job:
    """With every `auto` of its layout settled."""

    config: Config
    config_file: Path
    model: Description
    parameters: int
    on_gpu: bool
    precision: str
    fp8_scaling: str | None
    grain: int
    """What the sides of the layers' matmuls have to be multiples of."""
    stages: int
    micro_batch: int
    micro_batches: int
    overlaps: bool
    """Whether its collectives may go in pieces."""
    groups: dict[str, list[int]]
    """This rank's process group along each axis of the mesh."""

    @classmethod
    def open(cls, config: Config, config_file: Path) -> Self:
        """Called by every rank. `config_file` holds `config`. No weights are fetched."""
        blueprint = together(lambda: make_blueprint(config, None, weights=False, runs=False))
        layout = _core.job_layout(
            config._core, blueprint.model, together(lambda: read_table(config))
        )
        parameters = _core.count_parameters(blueprint.model)
        return cls(config, config_file, blueprint.description, parameters, **layout)

    @property
    def shape(self) -> Shape:
        assert self.model.shape is not None
        return self.model.shape

    @property
    def is_built_in(self) -> bool:
        return self.model.family in FAMILIES

    @property
    def names_layers(self) -> bool:
        """Whether the config may pick out a layer by its number."""
        args = self.model.args
        if args.get("mlp_only_layers") or args.get("decoder_sparse_step", 1) != 1:
            return True
        lora = self.model.lora
        patterns = [
            *self.config["model.freeze"],
            *(lora.targets + lora.modules_to_save if lora else []),
        ]
        patterns += [group["match"] for group in self.config["optimizer.groups"]]
        return any(re.search(r"[\d?]", pattern) for pattern in patterns)

    def args_for(self, shape: Shape) -> dict[str, Any]:
        """A built-in family's arguments are cut down with its shape."""
        args = self.model.args
        if not self.is_built_in or shape == self.shape:
            return args
        return args | {k: min(args[k], most) for k, most in _SMALL_ARGS.items() if args.get(k)}

    def derive(self, shape: Shape, *changes: Mapping[str, object]) -> Config:
        """This job's config for a model of `shape` with random weights, and without its data."""
        lacks = FAMILIES[self.model.family or ""].lacks if self.is_built_in else ()
        settings = _DETACHED | dict.fromkeys(("model.pretrained", "model.config"))
        settings |= {"model.family": literal(self.model.family or "")}
        settings |= {f"model.{k}": v for k, v in keys_of(shape).items() if k not in lacks}
        settings |= {"model.args": self.args_for(shape)}
        if self.model.lora is not None:  # An adapter's folder may have given these.
            settings |= {f"lora.{k}": v for k, v in asdict(self.model.lora).items() if k != "base"}
        for change in changes:
            # A section that is reset has to come before the keys that are then set in it.
            settings = {k: v for k, v in settings.items() if k not in change} | dict(change)
        return load_config(self.config_file, settings)
