# GPT-3 175B, for 1,024 GPUs of 80 GB: tensor 4 by pipeline 8 by data 32.
model:
  family: gpt2
  layers: 96
  hidden: 12288
  heads: 96
  vocab: 50257
  dropout: 0
  init_std: 0.006
data:
  train: ${DATA}/train
  validation: ${DATA}/validation
  seq_len: 2048
train:
  tokens: 3e11
  global_batch: 1536
  micro_batch: 1
optimizer:
  lr: 6e-5
  min_lr: 6e-6
  warmup_steps: 120
parallel:
  tensor: 4
  pipeline: 8
  virtual_stages: 2
  schedule: zero-bubble-v
  zero: 1
checkpoint:
  every: 30min
