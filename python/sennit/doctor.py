"""`sennit doctor`: whether this machine, or this job, is fit to train."""

import importlib.metadata
import platform
import shutil
import subprocess
from collections.abc import Iterator

from sennit import _core

_PACKAGES = ("numpy", "tokenizers", "huggingface_hub")


def examine() -> Iterator[str]:
    """The lines to print. Called by every rank, and only rank 0 gets any."""
    if _core.rank() == 0:
        yield from _versions()  # first, since the rest may be refused
    findings = _core.diagnose()
    if _core.rank() == 0:
        yield from findings.splitlines()


def _versions() -> Iterator[str]:
    packages = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    lines = {
        "sennit": importlib.metadata.version("sennit"),
        "python": f"{platform.python_version()}, {packages}",
        "mpirun": _describe_program("mpirun"),
        "srun": _describe_program("srun"),
    }
    yield from (f"{title:<10}{text}" for title, text in lines.items())


def _describe_program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        return "not in PATH"
    try:
        # Slurm's programs want a cluster's configuration, even for this.
        answer = subprocess.run(
            [path, "--version"], capture_output=True, text=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return f"{path}, which does not tell its version"
    version = answer.stdout.partition("\n")[0]
    return f"{path}: {version}"
