"""The tensors of a folder's safetensors files. Quantised ones are widened as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sennit._core import Refusal, SafetensorsFile
from sennit.files import read_json, refuse_lfs_pointer
from sennit.hf.names import Bounds, BoxReader, Floats

WEIGHTS = "model.safetensors"
_FLOATS = ("F32", "F16", "BF16")
# The 16 numbers of 4 bits: a sign, two bits of exponent and one of fraction.
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_MXFP4_BLOCK_BYTES = 16


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dims: list[int]
    dtype: str
    read: BoxReader

    def require_floats(self, folder: Path) -> None:
        if self.dtype not in _FLOATS:
            raise Refusal(
                f"{folder}: {self.name} is {self.dtype}; weights are read in F32, F16 or BF16, or "
                "with their scales in block FP8 or MXFP4"
            )


def weight_files(folder: Path) -> list[Path]:
    index = folder / f"{WEIGHTS}.index.json"
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not index.exists():
        raise Refusal(f"{folder} has no {WEIGHTS}; weights in other formats are not read")
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(each, str) for each in files.values()):
        raise Refusal(f"{index} has no weight_map from tensors to files")
    return [folder / each for each in sorted(set(files.values()))]


def check_quantization(quantization: object, where: str) -> None:
    """Of a config.json."""
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if quantization is not None and method not in ("fp8", "mxfp4"):
        raise Refusal(
            f"{where}: quantization_config is {quantization!r:.200}, and only the quant_methods "
            "fp8 and mxfp4 are implemented; start from the model's unquantised weights"
        )


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    refuse_lfs_pointer(path)
    file = SafetensorsFile(str(path))
    return {
        name: StoredTensor(name, dims, file.dtype(name), partial(file.read, name))
        for name, dims in file.shapes.items()
    }


def open_tensors(folder: Path, settings: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """`settings` is its config.json. A quantised tensor and its scales are given as one."""
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        tensors |= tensors_in(path)
    block = (settings.get("quantization_config") or {}).get("weight_block_size", [128, 128])
    for name, tensor in list(tensors.items()):
        if tensor.dtype == "F8_E4M3" and f"{name}_scale_inv" in tensors:
            tensors[name] = _from_fp8(folder, tensor, tensors.pop(f"{name}_scale_inv"), block)
        elif (stem := name.removesuffix("_blocks")) != name and f"{stem}_scales" in tensors:
            tensors[stem] = _from_mxfp4(folder, tensors.pop(name), tensors.pop(f"{stem}_scales"))
    return tensors


def _from_fp8(folder: Path, codes: StoredTensor, scales: StoredTensor, block: Any) -> StoredTensor:
    """Each block of a matrix has a factor. Several matrices may be stacked."""
    is_pair = isinstance(block, list) and [type(n) is int and n > 0 for n in block] == [True] * 2
    *stack, height, width = codes.dims if len(codes.dims) > 1 else [0, 0]
    if not is_pair or scales.dims != [*stack, -(-height // block[0]), -(-width // block[1])]:
        raise Refusal(
            f"{folder}: {scales.name} is {scales.dims}, which is not a scale for each block of "
            f"{block} in {codes.dims}"
        )

    def read(rows: Bounds, cols: Bounds) -> Floats:
        values = codes.read(rows, cols)
        if values.size:
            matrix, row = np.divmod(np.arange(*rows), height)
            bands = matrix * scales.dims[-2] + row // block[0]
            factors = scales.read((int(bands[0]), int(bands[-1]) + 1), (0, scales.dims[-1]))
            values *= factors[bands - bands[0]][:, np.arange(*cols) // block[1]]
        return values

    return StoredTensor(codes.name, codes.dims, "F32", read)


def _from_mxfp4(folder: Path, codes: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """Each 32 inputs of an output share a power of two. Widened, a matrix is inputs by outputs."""
    is_whole = len(scales.dims) == 3 and codes.dims == [*scales.dims, _MXFP4_BLOCK_BYTES]
    if not is_whole or (codes.dtype, scales.dtype) != ("U8", "U8"):
        raise Refusal(f"{folder}: {codes.name} and {scales.name} are not MXFP4's blocks and scales")
    experts, outputs, blocks = scales.dims
    inputs = 2 * _MXFP4_BLOCK_BYTES * blocks

    def matrix(expert: int) -> Floats:
        first, end = expert * outputs, (expert + 1) * outputs
        pairs = codes.read((first * blocks, end * blocks), (0, _MXFP4_BLOCK_BYTES)).astype(np.uint8)
        digits = _E2M1[np.stack([pairs & 15, pairs >> 4], axis=-1)].reshape(outputs, blocks, -1)
        exponents = scales.read((first, end), (0, blocks)).astype(np.int32) - 127
        widened: Floats = np.ldexp(digits, exponents[..., None]).reshape(outputs, inputs).T
        return widened

    def read(rows: Bounds, cols: Bounds) -> Floats:
        wanted = range(rows[0] // inputs, -(-rows[1] // inputs))
        skipped = wanted.start * inputs
        whole = np.vstack([matrix(expert) for expert in wanted])
        return whole[rows[0] - skipped : rows[1] - skipped, slice(*cols)]

    name = codes.name.removesuffix("_blocks")
    return StoredTensor(name, [experts, inputs, outputs], "F32", read)
