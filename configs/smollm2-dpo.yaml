# Teaches SmolLM2-135M-Instruct to prefer answers of one word, by DPO with LoRA. It runs on a CPU.
#
#   sennit train configs/smollm2-dpo.yaml
#   sennit train configs/smollm2-dpo.yaml lora.adapter=DIR   # from an exported SFT adapter
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
data:
  train: examples/data/pairs.jsonl
  format: preference
  validation: 0.1
  seq_len: 112
dpo:
  beta: 0.1
train:
  steps: 16
  global_batch: 4
  eval_every: 8
optimizer:
  lr: 3e-4
  warmup_steps: 2
  weight_decay: 0
log:
  samples: ["What is the capital of Belgium?"]
