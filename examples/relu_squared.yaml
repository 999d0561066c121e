# Tensor 2 x pipeline 2 x ZeRO-3 over the rest. From the repository's root:
#
#   sennit prepare docs/*.md -o data/docs
#   sennit train examples/relu_squared.yaml -n 8
#   sennit generate runs/relu_squared --model examples/relu_squared.py:ReluSquared --prompt "The "
model:
  family: examples/relu_squared.py:ReluSquared
  layers: 4
  hidden: 64
  heads: 4
  kv_heads: 2
  ffn: 256
  args: {logit_cap: 15}
data:
  train: data/docs
  seq_len: 64
train:
  steps: 200
  global_batch: 16
  micro_batch: 4
optimizer:
  lr: 5e-3
  warmup_steps: 20
parallel:
  tensor: 2
  pipeline: 2
  zero: 3
