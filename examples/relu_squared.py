"""A model of one's own: a transformer whose feed-forward network squares a ReLU.

There is no backward pass here, and no communication. `split` says how a weight is cut over the
tensor ranks, and all else is derived. relu_squared.yaml trains it.
"""

from sennit import Shape, nn


class Block(nn.Module):
    def __init__(self, c: Shape) -> None:
        self.norm1, self.norm2 = nn.RMSNorm(c.hidden), nn.RMSNorm(c.hidden)
        self.attention = nn.Attention(c.hidden, c.heads, c.kv_heads, rotary=True)
        self.up = nn.Linear(c.hidden, c.ffn, split="column")
        self.down = nn.Linear(c.ffn, c.hidden, split="row")

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.down(nn.relu(self.up(self.norm2(x))) ** 2)


class Head(nn.Module):
    def __init__(self, c: Shape, cap: float) -> None:
        self.norm = nn.RMSNorm(c.hidden)
        self.out = nn.Linear(c.hidden, c.vocab, split="column")
        self.cap = cap

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        return self.cap * nn.tanh(self.out(self.norm(x)) / self.cap)


class ReluSquared(nn.Model):
    """`c` is the config's shape, and the other arguments are its `model.args`."""

    def __init__(self, c: Shape, logit_cap: float) -> None:
        self.embed = nn.Embedding(c.vocab, c.hidden)
        self.blocks = [Block(c) for _ in range(c.layers)]
        self.head = Head(c, logit_cap)
