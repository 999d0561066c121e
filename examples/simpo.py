"""SimPO in place of DPO: it compares the answers' mean log-probabilities, and needs no reference.

sennit train configs/smollm2-dpo.yaml model.family=examples/simpo.py:SimPO dpo=null
"""

from sennit import nn
from sennit.models.llama import Llama

BETA, GAMMA = 2.0, 1.0


class SimPO(Llama):
    def loss(self, logits: nn.Tensor) -> nn.Tensor:
        log_probs = -nn.cross_entropy(logits)
        chosen, rejected = (
            nn.sequence_sum(log_probs * answer) / nn.sequence_sum(answer)
            for answer in (nn.column("chosen"), nn.column("rejected"))
        )
        margin = BETA * (chosen - rejected)
        nn.metric("margin", margin)
        nn.metric("accuracy", margin > 0)
        return nn.softplus(GAMMA - margin)
