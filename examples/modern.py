"""A small model of today's kind: linear attention, gated attention, experts, muP, and two heads.

sennit prepare docs/*.md -o data/docs
sennit train examples/modern.yaml -n 4
"""

import numpy as np

from sennit import Shape, nn

TUNED_WIDTH = 32  # under muP, a learning rate that suits this width suits any


def orthogonal(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.linalg.qr(random.normal(size=shape[::-1]))[0].T


class GatedAttention(nn.Module):
    """Each head has a gate, keys see the token before too, and half of each head turns."""

    def __init__(self, c: Shape) -> None:
        self.q_and_gate = nn.Linear(
            c.hidden, c.heads * (c.head_dim + 1), split="column", heads=c.heads
        )
        self.k, self.v = (
            nn.Linear(c.hidden, c.kv_heads * c.head_dim, split="column", heads=c.kv_heads)
            for _ in "kv"
        )
        self.out = nn.Linear(
            c.heads * c.head_dim, c.hidden, split="row", heads=c.heads, init=nn.init.zeros()
        )
        self.dim = c.head_dim

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        q, gate = nn.split_heads(self.q_and_gate(x), [self.dim, 1])
        k = self.k(0.5 * (x + nn.token_shift(x)))
        q, k = (nn.rotary(each, self.dim, features=range(self.dim // 2)) for each in (q, k))
        gate = nn.label("gate", nn.sigmoid(gate))  # for Trainer.activation
        nn.metric("closed_gates", nn.mean(gate < 0.1))
        mixed = nn.attention(q, k, self.v(x), self.dim)
        return self.out(mixed * nn.repeat_heads(gate, 1, self.dim))


class Mixture(nn.Module):
    """Top-k routing by hand, to experts with a squared ReLU that is clamped."""

    def __init__(self, c: Shape) -> None:
        self.scores = nn.Parameter(c.experts, c.hidden, init=orthogonal, init_scale=0.5)
        self.balancer = nn.LoadBalancer(c.experts)
        self.up = nn.GroupedLinear(c.experts, c.hidden, c.expert_ffn)
        self.down = nn.GroupedLinear(c.experts, c.expert_ffn, c.hidden)
        self.per_token = c.experts_per_token

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        logits = nn.linear(x, self.scores, fp32=True)
        chosen = nn.top_k(logits, self.per_token)
        self.balancer(logits, nn.softmax(logits), chosen)
        inner = nn.clamp(self.up(nn.dispatch(x, chosen)), 0, 8) ** 2
        return nn.combine(self.down(inner), nn.softplus(nn.take(logits, chosen)))


class Block(nn.Module):
    def __init__(self, c: Shape, is_linear: bool) -> None:
        self.norm1, self.norm2 = (nn.RMSNorm(c.hidden, zero_centered=True) for _ in range(2))
        self.mixer = (
            nn.GatedDeltaNet(c.hidden, c.heads, head_dim=c.head_dim)
            if is_linear
            else GatedAttention(c)
        )
        self.mixture = Mixture(c)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        x = x + self.mixer(self.norm1(x))
        return x + self.mixture(self.norm2(x))


class Heads(nn.Module):
    """The second predicts the token after the next, and only adds to the loss."""

    def __init__(self, c: Shape) -> None:
        self.norm = nn.RMSNorm(c.hidden)
        self.next, self.after_next = (
            nn.Linear(c.hidden, c.vocab, split="column") for _ in range(2)
        )
        self.prior = np.where(np.arange(c.vocab) < 128, 0, -3)  # ASCII is likelier
        self.ratio = c.hidden / TUNED_WIDTH

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        x = self.norm(x) / self.ratio
        nn.add_loss("after_next", 0.2 * nn.cross_entropy(self.after_next(x), ahead=1))
        return self.next(x) + self.prior


class Modern(nn.Model):
    def __init__(self, c: Shape) -> None:
        self.embed = nn.Embedding(c.vocab, c.hidden, init=nn.init.truncated_normal(1))
        self.blocks = [Block(c, is_linear=layer % 2 == 0) for layer in range(c.layers)]
        self.head = Heads(c)
        for block in self.blocks:
            nn.mup(block, c.hidden / TUNED_WIDTH)
