"""Direct preference optimisation (DPO), in the public API alone."""

from sennit import nn

USUAL_BETA = 0.1


def dpo_loss(logits: nn.Tensor, beta: float) -> nn.Tensor:
    """A sequence is a pair, and each of its tokens gets the pair's loss."""
    log_probs = -nn.cross_entropy(logits)

    def reward(answer: str) -> nn.Tensor:
        total = nn.sequence_sum(log_probs * nn.column(answer))
        return beta * (total - nn.column(f"reference_{answer}"))

    chosen, rejected = reward("chosen"), reward("rejected")
    margin = chosen - rejected
    nn.metric("chosen_reward", chosen)
    nn.metric("rejected_reward", rejected)
    nn.metric("margin", margin)
    nn.metric("accuracy", margin > 0)
    return nn.softplus(-margin)
