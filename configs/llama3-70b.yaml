# Llama 3 70B, for 512 GPUs of 80 GB: tensor 2, with ZeRO-3 (FSDP) over all 256 data ranks.
extends: llama3-8b.yaml
model:
  layers: 80
  hidden: 8192
  heads: 64
  ffn: 28672
optimizer:
  lr: 1.5e-4
  min_lr: 1.5e-5
parallel:
  tensor: 2
  zero: 3
  shard_group: null
