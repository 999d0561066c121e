r"""A model with a loss of its own: label smoothing and a z-loss, over GeGLU blocks with QK norm.

sennit prepare docs/*.md -o data/docs
sennit train examples/relu_squared.yaml run.dir=runs/own_loss parallel=null \
    model.family=examples/own_loss.py:Smoothed model.args=null
"""

from sennit import Shape, nn


class Block(nn.Module):
    def __init__(self, c: Shape) -> None:
        self.norm1, self.norm2 = nn.RMSNorm(c.hidden), nn.RMSNorm(c.hidden)
        self.attention = nn.Attention(c.hidden, c.heads, c.kv_heads, rotary=True, qk_norm_eps=1e-6)
        self.gate = nn.Linear(c.hidden, c.ffn, split="column")
        self.up = nn.Linear(c.hidden, c.ffn, split="column")
        self.down = nn.Linear(c.ffn, c.hidden, split="row")
        self.gain = nn.Parameter(1, mean=1, init_scale=0)
        self.layers = c.layers

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        x = x + self.attention(self.norm1(x))
        h = self.norm2(x)
        inner = nn.gelu(self.gate(h)) * self.up(h)
        nn.metric("inner_rms", nn.mean(inner**2) ** 0.5 / self.layers)  # summed over the layers
        return x + self.gain * self.down(inner)


class Head(nn.Module):
    def __init__(self, c: Shape) -> None:
        self.norm = nn.RMSNorm(c.hidden)
        self.out = nn.Linear(c.hidden, c.vocab, split="column")

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        return self.out(self.norm(x))


class Smoothed(nn.Model):
    def __init__(self, c: Shape) -> None:
        self.embed = nn.Embedding(c.vocab, c.hidden)
        self.blocks = [Block(c) for _ in range(c.layers)]
        self.head = Head(c)

    def loss(self, logits: nn.Tensor) -> nn.Tensor:
        z = nn.logsumexp(logits)
        nn.add_loss("z_loss", 1e-4 * z**2)
        return 0.9 * nn.cross_entropy(logits) + 0.1 * (z - nn.mean(logits))
