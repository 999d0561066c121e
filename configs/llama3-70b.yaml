# Llama 3 70B, for 512 GPUs of 80 GB: tensor 8 by pipeline 4 by data 16.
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
  tensor: 8
  pipeline: 4
  virtual_stages: 5
  schedule: interleaved
  zero: 1
  shard_group: null
