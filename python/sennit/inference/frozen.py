"""A model and its weights, from a run, a folder, the hub or a live Trainer."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from sennit import _core, nn
from sennit._core import Checkpoint, Refusal
from sennit.blueprint import Blueprint, make_blueprint
from sennit.config import literal, load_config
from sennit.data.tokenizer import Tokenizer
from sennit.description import Description
from sennit.files import read_json
from sennit.hf import stop_tokens
from sennit.hf.folder import ADAPTER_SETTINGS, SETTINGS, find_folder
from sennit.hf.origin import is_adapter
from sennit.hf.peft import SavedWeights
from sennit.hf.tensors import WEIGHTS
from sennit.models.families import FAMILIES, find_family
from sennit.nn.adapter import Adaptation
from sennit.nn.digest import TracedModel
from sennit.nn.objective import Objective
from sennit.nn.running import WeightReader
from sennit.nn.tracing import trace
from sennit.saved import read_checkpoint, saved_tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class FrozenModel:
    name: str
    module: nn.Model
    adaptation: Adaptation
    described: Description
    tokenizer: Tokenizer | None
    attachments: Mapping[str, bytes]
    read: WeightReader
    was_on_chats: bool = False
    saved_shapes: Mapping[str, list[int]] | None = None
    """Of a checkpoint, to which the module's code has to fit."""

    @classmethod
    def of_blueprint(cls, name: str, it: Blueprint, was_on_chats: bool = False) -> "FrozenModel":
        parts = it.module, it.adaptation, it.description, it.tokenizer, it.attachments
        return cls(name, *parts, it.first_weights, was_on_chats)

    def trace(self, seq_len: int, output: Callable[[nn.Tensor], nn.Tensor]) -> TracedModel:
        adaptation = replace(self.adaptation, names_base=False)
        traced = trace(
            self.module, seq_len, adaptation=adaptation, objective=Objective(output=output)
        )
        if (saved := self.saved_shapes) is None:
            return traced
        shapes = {name: list(dims) for name, dims in traced.shapes.items()}
        for name in [*shapes, *saved]:
            if shapes.get(name) != saved.get(name):
                there, here = saved.get(name, "absent"), shapes.get(name, "absent")
                raise Refusal(
                    f"{self.name} holds another model: {name} is {there} there, and {here} here"
                )
        return traced

    @property
    def max_positions(self) -> int | None:
        return self.described.shape.max_positions if self.described.shape else None

    def require_tokenizer(self, remedy: str) -> Tokenizer:
        if self.tokenizer is None:
            raise Refusal(f"{self.name} names no tokenizer; {remedy}")
        return self.tokenizer

    def stop_tokens(self, chat: bool = False) -> list[int]:
        stops = stop_tokens.of_checkpoint(
            self.described.token_ids, self.tokenizer, self.attachments
        )
        return stops + (stop_tokens.end_of_turn(self.tokenizer) if chat and self.tokenizer else [])

    @property
    def is_chat(self) -> bool:
        from sennit.data.chat_prompt import has_template

        return self.was_on_chats and self.tokenizer is not None and has_template(self.tokenizer)

    def encode_prompt(self, tokenizer: Tokenizer, prompt: str, chat: bool) -> list[int]:
        from sennit.data.chat_prompt import encode_chat_prompt

        if chat:
            return encode_chat_prompt(tokenizer, prompt)
        if not (ids := tokenizer.encode(prompt) or self.stop_tokens()[:1]):
            raise Refusal("the prompt is empty, and the tokenizer has no token to begin with")
        return ids


def using_model(
    name: str, own: str | nn.Model | None, base: str | None, use: Callable[[FrozenModel], T]
) -> T:
    """`own` is a model of one's own, or its FILE.py:CLASS. `base` is where a LoRA's base is now.

    If a live run removes its step under `use`, that starts again on the newer step.
    """
    if _is_run(name):
        return read_checkpoint(name, lambda saved: use(_of_checkpoint(saved, own, base)))
    return use(_of_folder(name, own, base))


def _is_run(name: str) -> bool:
    path = Path(name)
    if path.is_dir():
        return not any((path / file).exists() for file in (SETTINGS, ADAPTER_SETTINGS, WEIGHTS))
    is_hub_name = re.fullmatch(r"([\w-][\w.-]*/)?[\w-][\w.-]*", name)
    # A mistyped run lies in a folder that is there.
    return not is_hub_name or ("/" in name and path.parent.is_dir())


def _of_checkpoint(
    checkpoint: Checkpoint, own: str | nn.Model | None, base: str | None
) -> FrozenModel:
    """Its adapters are merged into its weights."""
    described = Description.from_json(checkpoint.model)
    if isinstance(own, nn.Model):
        module = own
    elif described.family is None or described.shape is None:
        raise Refusal(f"{checkpoint.path} is of a model that was built in a script, not a config")
    elif own is None and described.family not in FAMILIES:
        # A checkpoint is data, and never chooses code to run.
        raise Refusal(f"this model is defined by a file; pass --model {described.family} to run it")
    else:
        module = find_family(own or described.family).build(described.shape, described.args)
    if base is not None and not checkpoint.names_base:
        raise Refusal(f"{checkpoint.path} holds all of its weights, and needs no base; remove it")
    weights = SavedWeights(checkpoint, described, base=base)
    formats = {"  format: chat", "  format: preference"}
    return FrozenModel(
        checkpoint.path,
        module,
        Adaptation(),
        described,
        saved_tokenizer(checkpoint),
        checkpoint.attachments,
        weights.read,
        not formats.isdisjoint(checkpoint.config.splitlines()),
        weights.shapes,
    )


def _of_folder(name: str, own: str | nn.Model | None, base: str | None) -> FrozenModel:
    settings: dict[str, object] = {"data.seq_len": 1, "train.global_batch": 1, "train.steps": 1}
    folder = find_folder(name, "the model", False)
    if is_adapter(folder):
        base = base or read_json(folder / ADAPTER_SETTINGS).get("base_model_name_or_path")
        if not isinstance(base, str):
            raise Refusal(f"the adapter {name} does not say which model it is for; give --base")
        settings |= {"lora.adapter": literal(name), "lora.save_base": True}
    elif base is not None:
        raise Refusal(f"{name} is no adapter, and needs no base; remove it")
    settings["model.pretrained"] = literal(base or name)
    if isinstance(own, str):
        settings["model.family"] = literal(own)
    module = own if isinstance(own, nn.Model) else None
    return FrozenModel.of_blueprint(name, make_blueprint(load_config(None, settings), module))


def open_predictor(
    traced: TracedModel, settings: Mapping[str, object], alone: bool = False
) -> _core.Predictor:
    """`settings` are config keys, with the length and the batch."""
    fixed = {"train.steps": 1, "train.micro_batch": 1, "checkpoint.every": 0}
    # Whole rows on each tensor rank let the head be taken a chunk of them at a time.
    fixed |= {"parallel.sequence": False, "data.document_mask": not traced.has_prefix}
    return _core.Predictor(load_config(None, {**settings, **fixed})._core, traced, alone)
