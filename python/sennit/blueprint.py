"""From a config to all that the core needs to know of its model."""

import json
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from sennit import nn
from sennit._core import Refusal
from sennit.config import Config
from sennit.data.sources import agreed_tokenizer
from sennit.data.tokenizer import Tokenizer
from sennit.description import Description
from sennit.hf import base_weights, carried, stop_tokens
from sennit.hf.adapter_folder import AdapterFolder, AdapterWeights
from sennit.hf.folder import carried_files, find_folder
from sennit.hf.names import Bounds, Floats
from sennit.hf.origin import Origin
from sennit.hf.pretrained import BY_TOKEN, PretrainedWeights
from sennit.models.families import FAMILIES, check_keys, find_family, unused_keys
from sennit.models.family import Family
from sennit.models.lineage import ancestors, has_architecture
from sennit.models.shape import SHAPE_KEYS, Shape, complete_shape
from sennit.nn.adapter import Adaptation
from sennit.nn.digest import TracedModel
from sennit.nn.first_values import FirstValues
from sennit.nn.objective import TEACHER, Objective
from sennit.nn.recorder import TensorAxis
from sennit.nn.router_settings import RouterSettings
from sennit.nn.tracing import check_model, trace
from sennit.tuning.distillation import PublishedTeacher, distillation_loss
from sennit.tuning.dpo import USUAL_BETA, dpo_loss
from sennit.tuning.lora import Lora


class StoredWeights(Protocol):
    def __contains__(self, name: str, /) -> bool: ...
    def read(self, name: str, rows: Bounds, cols: Bounds, /) -> Floats: ...


@dataclass(frozen=True)
class Blueprint:
    module: nn.Model
    adaptation: Adaptation
    model: TracedModel
    description: Description
    tokenizer: Tokenizer | None
    own_values: FirstValues
    stored: dict[str, StoredWeights] = field(default_factory=dict)
    """By the keys that name them. A parameter starts from the first that has it."""
    notes: list[tuple[str, str]] = field(default_factory=list)
    attachments: dict[str, bytes] = field(default_factory=dict)
    """The published model's files that an export carries on, besides the tokenizer's."""
    warnings: list[str] = field(default_factory=list)
    """Of keys that have no effect. The caller prints them, if the config is the user's own."""

    def describe_tokenizer(self) -> str:
        # The name may be an absolute path, through folders whose names are not UTF-8.
        name = self.tokenizer and self.tokenizer.name.encode(errors="replace").decode()
        return json.dumps(name and {"name": name})

    def first_weights(self, name: str, rows: Bounds, cols: Bounds) -> Floats | None:
        """None for a parameter that the core draws."""
        found = next((each for each in self.stored.values() if name in each), self.own_values)
        return found.read(name, rows, cols)


def make_blueprint(
    config: Config, model: nn.Model | None, weights: bool = True, runs: bool = True
) -> Blueprint:
    """`model`, if given, stands in for the config's.

    Without `weights`, none are fetched. Unless it `runs`, its tables have shapes but no values.
    """
    key = next((k for k in ("model.pretrained", "model.config") if config[k]), None)
    if model is not None:
        _check_given_model(config)
    elif config["model.family"] is None and key is None:
        raise Refusal("there is no model; set model.family, model.pretrained or model.config")
    has_weights = weights and key == "model.pretrained"
    folder = None if key is None else find_folder(config[key], key, has_weights)
    origin = Origin() if folder is None else Origin.read(folder, _given_shape(config))
    if folder and not (origin.family or model or config["model.family"]):
        # A file is data, and never chooses code to run.
        raise Refusal(
            f"{folder} has only the weights of a custom model; name its class too, as in "
            f"model.family={origin.own_family or 'FILE.py:CLASS'}"
        )
    adapter = AdapterFolder(config["lora.adapter"]) if config["lora.adapter"] else None
    tokenizer = agreed_tokenizer(config, adapter.folder if adapter else None, folder)
    model, described = _build(config, model, origin, adapter, tokenizer)
    described, adaptation = _adapt(config, model, described, adapter)

    teacher, shape = None, described.shape
    if config["distill.teacher"]:
        teacher = PublishedTeacher.open(config, tokenizer, shape.vocab if shape else None, weights)
    traced = trace(
        model,
        config["data.seq_len"],
        shape.init_std if shape else config["model.init_std"] or Shape.init_std,
        adaptation=adaptation,
        objective=_objective(config, model, teacher),
        runs=runs,
        balancing=RouterSettings.from_config(config),
        tensor_axis=TensorAxis(config["parallel.tensor"], config["parallel.sequence"]),
    )
    described = _with_lineage(described, model, config["data.seq_len"])
    own_values = FirstValues(model.parameters(), config["run.seed"])
    stored: dict[str, StoredWeights] = {"distill.teacher": teacher} if teacher else {}
    blueprint = Blueprint(model, adaptation, traced, described, tokenizer, own_values, stored)
    if described.family in FAMILIES:
        blueprint.warnings.extend(unused_keys(config, model, origin.shape | _given_shape(config)))
    return (
        _with_weights(blueprint, folder, origin, adapter) if folder and has_weights else blueprint
    )


def _build(
    config: Config,
    model: nn.Model | None,
    origin: Origin,
    adapter: AdapterFolder | None,
    tokenizer: Tokenizer | None,
) -> tuple[nn.Model, Description]:
    if adapter is not None:
        origin = replace(origin, shape=origin.shape | adapter.shape_keys(origin.is_tied))
    if model is not None and origin.family is None:
        described = Description()
    elif model is not None:
        own = Family(model=type(model))
        described = _describe(config, f"SCRIPT.py:{type(model).__name__}", own, origin, tokenizer)
    else:
        name: Any = config["model.family"] or origin.family
        family = find_family(name)
        described = _describe(config, name, family, origin, tokenizer)
        assert described.shape is not None
        model = family.build(described.shape, described.args)
    check_model(model)
    return model, described


def _adapt(
    config: Config, model: nn.Model, described: Description, adapter: AdapterFolder | None
) -> tuple[Description, Adaptation]:
    if adapter is None and config["lora.rank"] is None:
        return described, Adaptation()
    names_base = base_weights.may_name_base(config)
    lora = Lora.from_config(config, adapter.lora_keys if adapter else {}, names_base)
    try:
        lora = lora.resolved(model, described.named_as)
        return replace(described, lora=lora), lora.adaptation(model, described.named_as, names_base)
    except Refusal as refusal:
        if adapter is None:
            raise
        raise Refusal(f"with the modules of {adapter.folder}, {refusal}") from None


def _objective(config: Config, model: nn.Model, teacher: PublishedTeacher | None) -> Objective:
    own_loss = getattr(model, "loss", None)
    if teacher is not None:
        settings = {key: config[f"distill.{key}"] for key in ("temperature", "weight")}
        loss = partial(distillation_loss, **settings, own_loss=own_loss or nn.cross_entropy)
        return Objective(loss, teacher=teacher.teacher)
    if config["data.format"] != "preference":
        return Objective()
    if own_loss and config["dpo.beta"]:
        raise Refusal("dpo.beta is set, but the model's own loss replaces DPO's; remove one")
    loss = own_loss or partial(dpo_loss, beta=config["dpo.beta"] or USUAL_BETA)
    return Objective(loss, validates_loss=True)


def _check_given_model(config: Config) -> None:
    for key in ("model.family", "model.config"):
        if config[key]:
            raise Refusal(f"there are two models, the Trainer's and {key}; remove one")
    for key in (*SHAPE_KEYS, "args"):
        if key != "init_std" and config[f"model.{key}"] not in (None, {}):
            raise Refusal(f"model.{key} has no effect on a model given to the Trainer; remove it")


def _given_shape(config: Config) -> dict[str, Any]:
    return {key: value for key in SHAPE_KEYS if (value := config[f"model.{key}"]) is not None}


def _describe(
    config: Config, name: str, family: Family, origin: Origin, tokenizer: Tokenizer | None
) -> Description:
    given = _given_shape(config)
    implied: dict[str, Any] = {"max_positions": config["data.seq_len"]}
    token_ids: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None}
    if tokenizer is not None:
        implied["vocab"] = tokenizer.vocab_size
        token_ids["bos_token_id"] = next(iter(tokenizer.start_ids), tokenizer.eos_id)
        token_ids["eos_token_id"] = tokenizer.eos_id
    implied |= origin.shape
    if tokenizer is not None and tokenizer.new_tokens:
        implied["vocab"] = max(implied["vocab"], tokenizer.vocab_size)
    if config["data.format"] == "preference":
        implied["dropout"] = 0.0  # which would make the model differ from its own reference
    token_ids |= origin.token_ids

    usual = FAMILIES[origin.family] if origin.family else family
    if "rope_theta" not in usual.lacks:
        # Rotary positions have no end, but a server holds an export to the length that it states.
        implied["max_positions"] = max(implied["max_positions"], config["data.seq_len"])
    check_keys(name, family, given, implied | given)
    shape = complete_shape({**usual.defaults, **implied, **given}, usual.gated)
    if tokenizer is not None:
        token_ids = _as_trained(config, token_ids, tokenizer, shape.vocab)
    args = origin.args | config["model.args"]
    if name in FAMILIES:
        return Description(name, shape, family.complete_args(name, args), token_ids)
    if origin.family:
        # So a class need not take the published settings that are the usual ones.
        defaults = usual.complete_args(origin.family, {})
        args = {k: v for k, v in origin.args.items() if v != defaults[k]} | config["model.args"]
    return Description(name, shape, args, token_ids, base=origin.family)


def _with_lineage(described: Description, model: nn.Model, seq_len: int) -> Description:
    """Notes the built-in family, if any, as which a model of one's own can be exported."""
    if described.family in FAMILIES or described.shape is None:
        return described
    # Their names decide which layers share an adapter, and a run without a base has had ours.
    candidates = [described.base] if described.base else [] if described.lora else ancestors(model)
    for name in candidates:
        if has_architecture(model, name, described.shape, described.args, seq_len):
            return replace(described, base=name, keeps_architecture=True)
    return described


def _with_weights(
    blueprint: Blueprint, folder: Path, origin: Origin, adapter: AdapterFolder | None
) -> Blueprint:
    described, tokenizer = blueprint.description, blueprint.tokenizer
    shapes = {n: dims for n, dims in blueprint.model.shapes.items() if not n.startswith(TEACHER)}
    experts = described.shape.experts if described.shape else 0
    # A new token may take a spare row, which has to start as new rows do.
    known = (
        tokenizer.vocab_size - tokenizer.new_tokens if tokenizer and tokenizer.new_tokens else None
    )
    is_exact = described.family in FAMILIES
    published = origin.weights(folder, shapes, experts, is_exact=is_exact, known_tokens=known)
    stored, notes = dict(blueprint.stored), published.notes
    if adapter is not None:
        family = described.named_as
        stored["lora.adapter"] = AdapterWeights(adapter, family, shapes, experts, published)
        notes = [*notes, ("adapter", f"from {adapter.folder}")]
    if described.lora is not None:
        _require_new_weights_learn(described.lora, folder, shapes, published)
        described = replace(described, base_weights=base_weights.describe(folder))
    if published.carried:
        described = replace(described, carried=carried.describe(folder, published.carried))
    return replace(
        blueprint,
        description=described,
        stored=stored | {"model.pretrained": published},
        notes=notes,
        attachments=carried_files(folder),
    )


def _require_new_weights_learn(
    lora: Lora, folder: Path, shapes: dict[str, tuple[int, ...]], published: PretrainedWeights
) -> None:
    for name, dims in shapes.items():
        if ".lora_" in name or name in lora.modules_to_save:
            continue
        if name not in published:
            raise Refusal(
                f"{name} is not in {folder}, and under LoRA it would never learn; add it to "
                "lora.modules_to_save"
            )
        if name in BY_TOKEN and dims[0] > published.known_tokens:
            raise Refusal(
                f"the model gets new tokens after its {published.known_tokens}, but under LoRA "
                "their rows would never learn; set lora.modules_to_save=[embed, head.out]"
            )


def _as_trained(
    config: Config, token_ids: dict[str, Any], tokenizer: Tokenizer, vocab: int
) -> dict[str, Any]:
    """A published model's token ids, with those by which this run starts and ends its texts."""
    stops = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    if config["data.format"] != "tokens":
        stops += stop_tokens.end_of_turn(tokenizer)
    if max([tokenizer.vocab_size - tokenizer.declared_tokens - 1, *stops]) >= vocab:
        raise Refusal(
            f"model.vocab is {vocab}, but the tokenizer {tokenizer.name} has "
            f"{tokenizer.vocab_size} tokens; set model.vocab={tokenizer.vocab_size} to resize the "
            "embedding"
        )
    start = {"bos_token_id": tokenizer.start_ids[0]} if tokenizer.start_ids else {}
    return stop_tokens.including(token_ids | start, stops)
