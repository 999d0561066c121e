"""Runs fuzz targets from sound inputs: run.py BUILD SECONDS [TARGET...]."""

import io
import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]

CONFIG = """\
model: {args: {a: &a [1, 2.5, true], b: *a}, freeze: ["*embed*"]}
data:
  train: [{path: "${HOME}/a", weight: 0.7}, {path: ~/b, weight: 3e-1}]
  validation: {web: v, code: [w, x]}
  seq_len: 1_024
train: {<<: {global_batch: 8}, epochs: 1.5}
checkpoint: {every: 10min, local: {dir: /scratch}}
"""


def token_files():
    tokens = np.arange(12, dtype="<u2")
    array = io.BytesIO()
    np.save(array, tokens)
    return [
        b"MMIDIDX\0\0" + struct.pack("<QBQQ3i3q3q", 1, 8, 3, 3, 4, 2, 6, 0, 8, 12, 0, 1, 3),
        b"TNTIDX\0\0" + struct.pack("<17q", 1, 8, 2, 2, 2, 3, 0, 1, 2, 0, 4, 12, 4, 8, 0, 1, 2),
        struct.pack("<3i1012x", 20240520, 1, 12) + tokens.tobytes(),
        struct.pack("<8s4i1000x", b"BIN.TOK\n", 2, 2, 12, 100) + tokens.tobytes(),
        array.getvalue(),
    ]


def safetensors_file():
    header = {
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]},
        "b": {"dtype": "BF16", "shape": [3], "data_offsets": [16, 22]},
        "c": {"dtype": "F16", "shape": [1, 1], "data_offsets": [22, 24]},
    }
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(24)


def seeds():
    """By target."""
    manifests = ROOT.glob("tests/*/**/version-1/checkpoints/*/manifest.json")
    return {
        "config": [CONFIG.encode(), *(file.read_bytes() for file in ROOT.glob("configs/*.yaml"))],
        "manifest": [file.read_bytes().partition(b",")[2] for file in manifests],
        "safetensors": [safetensors_file()],
        "schedule": [
            b"\x090F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n",
            b'\x05"0F0";3F0;3I0;3W0;0I0;0W0 # a V\r\n1F0;2F0;2I0;2W0;1I0;1W0\r\n',
        ],
        "tokens": token_files(),
    }


def main(build, seconds, *targets):
    """Each target keeps its corpus, and any input that fails it, under `build`."""
    inputs, failed = seeds(), []
    for target in targets or inputs:
        corpus = Path(build, "corpus", target)
        corpus.mkdir(parents=True, exist_ok=True)
        for i, seed in enumerate(inputs[target]):
            (corpus / f"seed-{i}").write_bytes(seed)
        limits = [f"-max_total_time={seconds}", "-timeout=10", "-max_len=16384"]
        output = [f"-artifact_prefix={build}/{target}-", "-verbosity=0", "-print_final_stats=1"]
        output.append("-print_funcs=0")  # naming each function that is reached takes seconds
        print(f"fuzzing {target} for {seconds} s", flush=True)
        if subprocess.run([Path(build, target), corpus, *limits, *output], check=False).returncode:
            failed.append(target)
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
