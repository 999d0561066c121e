"""From a config to all that the core needs to know of its model."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sennit import _core, nn
from sennit._core import Refusal
from sennit.config import Config
from sennit.data.sources import agreed_tokenizer
from sennit.data.tokenizer import Tokenizer
from sennit.description import Description
from sennit.files import read_json
from sennit.hf.folder import PretrainedWeights, carried_files, find_folder
from sennit.hf.settings import read_settings
from sennit.lora import Lora
from sennit.models.families import FAMILIES, find_family
from sennit.models.shape import SHAPE_KEYS, Shape, complete_shape
from sennit.nn.tracing import trace


@dataclass(frozen=True)
class Blueprint:
    model: _core.Model
    description: Description
    tokenizer: Tokenizer | None
    pretrained: PretrainedWeights | None = None
    attachments: dict[str, bytes] = field(default_factory=dict)
    """The published model's files that an export carries on, besides the tokenizer's."""

    def describe_tokenizer(self) -> str:
        # The name may be an absolute path, through folders whose names are not UTF-8.
        name = self.tokenizer and self.tokenizer.name.encode(errors="replace").decode()
        return json.dumps(name and {"name": name})


def make_blueprint(config: Config, model: nn.Model | None, weights: bool = True) -> Blueprint:
    """`model`, if given, stands in for the config's. Without `weights`, none are fetched."""
    sources = [k for k in ("model.family", "model.pretrained", "model.config") if config[k]]
    if model is not None:
        if sources:
            raise Refusal(f"there are two models, the Trainer's and {sources[0]}; remove one")
        for key in (*SHAPE_KEYS, "args"):
            if key != "init_std" and config[f"model.{key}"] not in (None, {}):
                raise Refusal(
                    f"model.{key} has no effect on a model given to the Trainer; remove it"
                )
        described = Description(lora=Lora.from_config(config))
        init_std = config["model.init_std"] or Shape.init_std
        traced = trace(model, config["data.seq_len"], init_std, described.adapters)
        return Blueprint(traced, described, agreed_tokenizer(config, None))
    if not sources:
        raise Refusal("there is no model; set model.family, model.pretrained or model.config")

    [key] = sources
    has_weights = weights and key == "model.pretrained"
    folder = None if key == "model.family" else find_folder(config[key], key, has_weights)
    tokenizer = agreed_tokenizer(config, folder)
    described = _describe(config, folder, tokenizer)
    assert described.family is not None and described.shape is not None
    model = find_family(described.family).build(described.shape, described.args)
    traced = trace(model, config["data.seq_len"], described.shape.init_std, described.adapters)
    if folder is None or not has_weights:
        return Blueprint(traced, described, tokenizer)
    shapes = {name: parameter.shape for name, parameter in model.parameters().items()}
    published = PretrainedWeights(folder, described.family, shapes)
    return Blueprint(traced, described, tokenizer, published, carried_files(folder))


def _describe(config: Config, folder: Path | None, tokenizer: Tokenizer | None) -> Description:
    given = {key: value for key in SHAPE_KEYS if (value := config[f"model.{key}"]) is not None}
    implied: dict[str, Any] = {"max_positions": config["data.seq_len"]}
    token_ids: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None}
    if tokenizer is not None:
        implied["vocab"] = tokenizer.vocab_size
        token_ids["bos_token_id"] = next(iter(tokenizer.start_ids), tokenizer.eos_id)
        token_ids["eos_token_id"] = tokenizer.eos_id

    name = config["model.family"]
    if folder is not None:
        settings = read_json(folder / "config.json")
        name, published = read_settings(settings, str(folder / "config.json"), given)
        implied |= published
        token_ids |= {key: value for key, value in settings.items() if key.endswith("_token_id")}
    family = find_family(name)
    if "rope_theta" not in family.lacks:
        # Rotary positions have no end, but a server holds an export to the length that it states.
        implied["max_positions"] = max(implied["max_positions"], config["data.seq_len"])
    for key in family.lacks:
        if key in given:
            raise Refusal(f"model.{key} is set, but {name} has no such setting; remove it")
    shape = complete_shape({**family.defaults, **implied, **given}, family.gated)
    if tokenizer is not None and tokenizer.vocab_size > shape.vocab:
        raise Refusal(
            f"model.vocab is {shape.vocab}, but the tokenizer {tokenizer.name} has "
            f"{tokenizer.vocab_size} tokens"
        )
    if config["model.args"] and name in FAMILIES:
        raise Refusal(f"model.args is for a model of your own; {name} takes none")
    return Description(name, shape, config["model.args"], token_ids, Lora.from_config(config))
