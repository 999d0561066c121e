# Llama 3 70B on one node of 8 GPUs of 80 GB, with 1 TB of host memory and two drives.
extends: llama3-70b.yaml
train:
  global_batch: 64
  micro_batch: 2
  recompute: full
parallel:
  tensor: 1
offload:
  optimizer: nvme
  parameters: cpu
  activations: cpu
  dir: [/nvme0/swap, /nvme1/swap]
  host_memory: 96GiB
