"""GPT-2."""

from sennit import nn
from sennit.models.shape import Shape


class Embed(nn.Module):
    def __init__(self, c: Shape) -> None:
        self.tokens = nn.Embedding(c.vocab, c.hidden)
        self.positions = nn.Embedding(c.max_positions, c.hidden, split=False)
        self.dropout = c.dropout

    def forward(self, tokens: nn.Tensor) -> nn.Tensor:
        return nn.dropout(self.tokens(tokens) + self.positions(nn.positions()), self.dropout)


class Block(nn.Module):
    def __init__(self, c: Shape) -> None:
        # The residual stream sums 2L outputs, and starts with the variance of one.
        scale = (2 * c.layers) ** -0.5
        self.attention_norm = nn.LayerNorm(c.hidden, c.norm_eps)
        self.attention = nn.Attention(
            c.hidden,
            c.heads,
            c.kv_heads,
            head_dim=c.head_dim,
            qkv_bias=True,
            out_bias=True,
            out_init_scale=scale,
            dropout=c.dropout,
        )
        self.mlp_norm = nn.LayerNorm(c.hidden, c.norm_eps)
        self.up = nn.Linear(c.hidden, c.ffn, bias=True, split="column")
        self.down = nn.Linear(c.ffn, c.hidden, bias=True, split="row", init_scale=scale)
        self.dropout = c.dropout

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        x = x + nn.dropout(self.attention(self.attention_norm(x)), self.dropout)
        return x + nn.dropout(self.down(nn.gelu(self.up(self.mlp_norm(x)))), self.dropout)


class Head(nn.Module):
    def __init__(self, c: Shape, embed: nn.Embedding) -> None:
        self.norm = nn.LayerNorm(c.hidden, c.norm_eps)
        self.out = nn.Linear(c.hidden, c.vocab, split="column")
        if c.tie_embeddings:
            self.out.weight = embed.weight

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        return self.out(self.norm(x))


class GPT2(nn.Model):
    def __init__(self, c: Shape) -> None:
        self.embed = Embed(c)
        self.blocks = [Block(c) for _ in range(c.layers)]
        self.head = Head(c, self.embed.tokens)
