"""Prints how many parameters a second DeepSpeed's CPU Adam updates, of so many."""

import os
import statistics
import sys
import time


def main(count: int) -> None:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    parameter = torch.nn.Parameter(torch.rand(count))
    parameter.grad = torch.rand(count)
    adam = DeepSpeedCPUAdam([parameter], weight_decay=0.1)
    adam.step()  # allocates the moments
    rates = []
    for _ in range(5):
        began = time.perf_counter()
        adam.step()
        rates.append(count / (time.perf_counter() - began))
    print(statistics.median(rates))


if __name__ == "__main__":
    main(int(sys.argv[1]))
