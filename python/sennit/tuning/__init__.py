"""Ways to tune a trained model: LoRA, DPO and distillation."""
