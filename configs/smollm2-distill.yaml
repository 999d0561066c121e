# Distils SmolLM2-135M-Instruct into a new model of four layers, with its tokenizer. It runs on a
# CPU. So little data shows only that the divergence falls; a useful student takes billions of tokens.
#
#   sennit train configs/smollm2-distill.yaml
model:
  config: HuggingFaceTB/SmolLM2-135M-Instruct
  layers: 4
distill:
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
  temperature: 2
  weight: 0.9
data:
  train: examples/data/chats.jsonl
  format: chat
  validation: 0.1
  seq_len: 256
train:
  epochs: 1
  global_batch: 1
  eval_every: 10
optimizer:
  lr: 1e-3
  warmup_steps: 2
