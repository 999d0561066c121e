"""What a model adds to its loss, and to its log."""

from sennit import _core
from sennit.nn.functions import later_ids
from sennit.nn.recorder import recorder, refuse
from sennit.nn.tensor import Tensor, apply


def cross_entropy(logits: Tensor, ahead: int = 0) -> Tensor:
    """Each token's loss on its target, as a column. It is 0 for a token that does not count.

    With `ahead`, the target is that of the token so many later, if its document goes on so far.
    """
    return apply("cross_entropy", logits, later_ids(ahead, of_targets=True))


def column(name: str) -> Tensor:
    """A number for each token that comes with the batch, from `Trainer.step` or from the data."""
    recorder().model.columns.add(_checked(name, "a column"))
    return Tensor(recorder().graph.column(recorder().model, name))


def document_sum(x: Tensor) -> Tensor:
    """Gives each token the sum of a column over its whole document, later tokens included."""
    return apply("document_sum", x, optional=[None], whole_sequence=False)


def sequence_sum(x: Tensor) -> Tensor:
    """The same over all the documents of its sequence, such as the two of a preference pair."""
    return apply("document_sum", x, optional=[None], whole_sequence=True)


def add_loss(name: str, term: Tensor) -> None:
    """Adds the mean of a column over the step's counted tokens to the loss, and logs it."""
    add_term(_checked(name), term, is_loss=True)


def metric(name: str, value: Tensor) -> None:
    """Logs the mean of a column over the step's counted tokens. Those of one name are summed."""
    add_term(_checked(name), value, is_loss=False)


def add_term(name: str, term: object, is_loss: bool) -> None:
    what = f"'{name}'" if name else "the model's loss"
    if not isinstance(term, Tensor) or (term._rows(), term.features) != (_core.TOKENS, 1):
        refuse(f"{what} has to be a tensor with one number for each token; nn.mean gives one")
    term._require_floats(what)
    recorder().add_term(name, term._value(), is_loss)


def _checked(name: str, what: str = "the log") -> str:
    if not isinstance(name, str) or not (name.isascii() and name.isidentifier()):
        refuse(f"a name for {what} is made of letters, digits and underscores, not {name!r}")
    return name
