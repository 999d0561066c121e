"""The reference workloads, which Sennit and its peer both run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    llama: bool
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    seq: int
    batch: int

    @property
    def flops_per_token(self) -> float:
        """Matrix work of forward and backward, counting the causal half of attention."""
        kv = self.hidden // self.heads * self.kv_heads
        block = self.hidden * (2 * self.hidden + 2 * kv + (3 if self.llama else 2) * self.ffn)
        return 6.0 * (self.layers * (block + self.seq * self.hidden) + self.hidden * self.vocab)


WORKLOADS = {
    "llama-1m": Workload(True, 4, 128, 4, 2, 384, 256, 256, 16),
    "llama-32m": Workload(True, 8, 512, 8, 4, 1408, 8192, 512, 4),
    "gpt2-124m": Workload(False, 12, 768, 12, 12, 3072, 50257, 256, 4),
}
