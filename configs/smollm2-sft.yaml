# Teaches SmolLM2-135M-Instruct to answer in one word, by SFT with LoRA. It runs on a CPU.
#
#   sennit train configs/smollm2-sft.yaml
#   sennit generate runs/smollm2-sft --prompt "What is the capital of Belgium?"
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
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
  weight_decay: 0
log:
  samples: ["What is the capital of Belgium?"]
