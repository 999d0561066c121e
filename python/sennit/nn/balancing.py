"""What keeps the experts' load even, in ways that depend on no layout and no micro-batch."""

from sennit import _core
from sennit.nn import functions
from sennit.nn.losses import add_loss
from sennit.nn.module import Module
from sennit.nn.recorder import BALANCE_LOSS, Z_LOSS, recorder, refuse
from sennit.nn.routing import require_choices
from sennit.nn.tensor import Tensor, apply, apply_for_all


class LoadBalancer(Module):
    """Counts a router's choices, logs its load, and applies the config's `router` section.

    With `bias`, it keeps a number for each expert, to be added to the scores that choose. Each step
    raises it for the experts that had too few tokens, and lowers it for the others.
    """

    def __init__(self, experts: int, *, bias: bool = False) -> None:
        most = _core.SHAPE_LIMITS["experts"]
        if not isinstance(experts, int) or not 0 < experts <= most:
            refuse(f"the number of experts is a whole number from 1 to {most}, not {experts!r}")
        self._experts, self._has_bias = experts, bias

    @property
    def bias(self) -> Tensor:
        """One row. No gradient reaches it."""
        if not self._has_bias:
            refuse("this LoadBalancer has no bias; make it with bias=True")
        if self in recorder().fixed_biases:
            return functions.constant(recorder().fixed_biases[self])
        return Tensor(recorder().graph.router_bias(recorder().router(self), 1, self._experts))

    def forward(self, logits: Tensor, probabilities: Tensor, chosen: Tensor) -> None:
        """Each row of `probabilities` sums to 1."""
        if self in recorder().fixed_biases:
            return
        experts, settings = self._experts, recorder().balancing
        require_choices("a LoadBalancer", chosen, experts)
        recorder().called_balancers.add(self)
        apply_for_all("record_load", chosen, experts=experts, router=recorder().router(self))
        if weight := settings.loss_weight(self._has_bias):
            crowding = functions.sum(probabilities * self._shares(chosen))
            add_loss(BALANCE_LOSS, crowding * (weight * experts))
        if settings.z_loss:
            add_loss(Z_LOSS, functions.logsumexp(logits) ** 2 * settings.z_loss)

    def _shares(self, chosen: Tensor) -> Tensor:
        """A whole batch's are known only after all its forward passes, so they are a step late."""
        if recorder().balancing.over_batch:
            return Tensor(recorder().graph.router_shares(recorder().router(self), 1, self._experts))
        return apply("sequence_shares", chosen, experts=self._experts)
