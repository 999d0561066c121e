"""Distillation: a student learns the predictions of a frozen teacher."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sennit import nn
from sennit._core import Refusal
from sennit.config import Config
from sennit.data.tokenizer import Tokenizer, load_tokenizer
from sennit.data.tokenizer_files import DEFINITION
from sennit.hf.folder import find_folder
from sennit.hf.names import Bounds, Floats
from sennit.hf.origin import Origin
from sennit.hf.pretrained import PretrainedWeights
from sennit.models.families import FAMILIES
from sennit.models.shape import complete_shape
from sennit.nn.module import named
from sennit.nn.objective import TEACHER, Teacher


def distillation_loss(
    logits: nn.Tensor,
    taught: nn.Tensor,
    *,
    temperature: float,
    weight: float,
    own_loss: Callable[[nn.Tensor], nn.Tensor],
) -> nn.Tensor:
    """Hinton's: the KL divergence from the teacher, times the square of the temperature."""
    if logits.features != taught.features:
        raise Refusal(
            f"the model has {logits.features} logits, but distill.teacher has {taught.features}; "
            "both need the same vocabulary"
        )
    student, teacher = logits.float(), taught.float()
    if temperature != 1:
        student, teacher = student / temperature, teacher / temperature
    log_probs = teacher - nn.logsumexp(teacher)
    divergence = nn.sum(nn.exp(log_probs) * (log_probs - student)) + nn.logsumexp(student)
    nn.metric("kl", divergence)
    loss = weight * temperature**2 * divergence
    return loss if weight == 1 else loss + (1 - weight) * own_loss(logits)


@dataclass(frozen=True)
class PublishedTeacher:
    teacher: Teacher
    weights: PretrainedWeights | None

    @classmethod
    def open(
        cls, config: Config, tokenizer: Tokenizer | None, vocab: int | None, with_weights: bool
    ) -> Self:
        """It gets the student's `vocab`, since models of one tokenizer differ in spare rows."""
        folder = find_folder(config["distill.teacher"], "distill.teacher", with_weights)
        origin = Origin.read(folder, {"dropout": 0.0})
        if origin.family is None:
            raise Refusal(f"distill.teacher: {folder} is not a model of a built-in family")
        vocab = vocab or origin.shape["vocab"]
        _require_same_vocabulary(folder, origin.shape["vocab"], tokenizer, vocab)
        family = FAMILIES[origin.family]
        keys = {"max_positions": config["data.seq_len"], **family.defaults, **origin.shape}
        shape = complete_shape(keys | {"vocab": vocab, "dropout": 0.0}, family.gated)
        model = family.build(shape, family.complete_args(origin.family, origin.args))
        if not with_weights:
            return cls(Teacher(model, {}), None)

        routers = {n: x._experts for n, x in named(model, nn.LoadBalancer).items() if x._has_bias}
        shapes = {name: parameter.shape for name, parameter in model.parameters().items()}
        shapes |= {f"{name}.bias": (experts,) for name, experts in routers.items()}
        weights = origin.weights(folder, shapes, shape.experts, is_exact=True, known_tokens=vocab)
        biases = {name: weights.read(f"{name}.bias", (0, 1), (0, n)) for name, n in routers.items()}
        return cls(Teacher(model, biases), weights)

    def __contains__(self, name: str) -> bool:
        return self.weights is not None and name.startswith(TEACHER)

    def read(self, name: str, rows: Bounds, cols: Bounds) -> Floats:
        assert self.weights is not None
        return self.weights.read(name.removeprefix(TEACHER), rows, cols)


def _require_same_vocabulary(
    folder: Path, their_vocab: int, tokenizer: Tokenizer | None, vocab: int
) -> None:
    if tokenizer is None or not (folder / DEFINITION).exists():
        if their_vocab != vocab:
            raise Refusal(
                f"the model has {vocab} tokens, but distill.teacher has {their_vocab}, and there "
                "are not two tokenizers to show that they mean the same"
            )
        return
    theirs = load_tokenizer(str(folder))
    shared = list(range(min(theirs.vocab_size, tokenizer.vocab_size - tokenizer.new_tokens)))
    if theirs.decode(shared) != tokenizer.decode(shared):
        raise Refusal(
            f"distill.teacher has another vocabulary than the tokenizer {tokenizer.name}; choose a "
            "teacher that has the same"
        )
