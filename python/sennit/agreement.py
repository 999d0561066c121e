"""What the ranks of a job compare before they train: their configs, and then their models.

The core compares their data and their transfers.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from sennit import _core
from sennit.blueprint import Blueprint
from sennit.config import Config
from sennit.job import together
from sennit.nn.digest import digest_of

# Each rank's own affair: its share of its host, and what only rank 0 acts on.
_FREE = ("run.threads", "offload.dir", "offload.host_memory", "log.tensorboard", "log.wandb")
# Hosts may have copies of these at paths of their own, so what lies there is compared instead.
_PLACES = (
    *("model.family", "model.pretrained", "model.config", "data.tokenizer", "data.cache"),
    *("data.train", "data.validation", "checkpoint.local"),
    *("lora.adapter", "distill.teacher", "data.chat_template"),
)
# Of a pretrained model, one value is compared in so many parameters.
_PROBE_STRIDE = 7


def require_same_config(config: Config, training: bool) -> None:
    facts = [("the task", "training" if training else "evaluation")]
    for section, keys in config._sections.items():
        for name, value in keys.items():
            key = f"{section}.{name}"
            is_table = key == "parallel.schedule" and value.lower().endswith(".csv")
            is_place = key in _PLACES or is_table
            if key not in _FREE:
                facts.append((key, _spell(_without_paths(value) if is_place else value)))
    _core.require_agreement(facts, "give all of them the same config and overrides")


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: each if key == "every" else _without_paths(each) for key, each in value.items()
        }
    if isinstance(value, list):
        return [_without_paths(each) for each in value]
    return "a path" if isinstance(value, str) else value


def _spell(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def require_same_model(blueprint: Blueprint) -> None:
    facts = together(lambda: list(_model_facts(blueprint)))
    _core.require_agreement(facts, "give all of them the same model's code and files")


def _model_facts(blueprint: Blueprint) -> Iterator[tuple[str, str]]:
    described = json.loads(blueprint.description.to_json())
    for key, value in (described.get("architecture", {}) | described.get("settings", {})).items():
        yield key if key.startswith("lora.") else f"model.{key}", _spell(value)
    for part, digest in blueprint.model.digests.items():
        yield f"the digest of the model's code for {part}", digest
    yield "the digest of the model's parameters", blueprint.model.parameters_digest
    if blueprint.tokenizer is not None:
        for name, contents in sorted(blueprint.tokenizer.files().items()):
            yield f"the digest of data.tokenizer's {name}", _digest_of_bytes(contents)
    for key, weights in blueprint.stored.items():
        # Models that were tuned from one base differ in almost every value, so a few tell.
        probed = [name for name in blueprint.model.parameter_names if name in weights][
            ::_PROBE_STRIDE
        ]
        values = [weights.read(name, (0, 1), (0, 1)).tobytes().hex() for name in probed]
        yield f"the digest of {key}'s weights", digest_of(values)


def _digest_of_bytes(contents: bytes) -> str:
    return hashlib.blake2b(contents, digest_size=8).hexdigest()
