"""Imported first, so that what Sennit cannot start without is named with its package."""

import importlib

# By how a library's file name begins: its package in Debian and Ubuntu, and in conda-forge.
_LIBRARIES = {
    "libmpi": ("libopenmpi-dev", "openmpi"),
    "libdnnl": ("libdnnl-dev", "onednn"),
    "libhwy": ("libhwy-dev", "libhwy"),
    "libfmt": ("libfmt-dev", "fmt"),
    "libyaml-cpp": ("libyaml-cpp-dev", "yaml-cpp"),
    "libxxhash": ("libxxhash-dev", "xxhash"),
    "liburing": ("liburing-dev", "liburing"),
    "libgomp": ("libgomp1", "libgomp"),
    "GLIBCXX": ("g++", "libstdcxx"),
}
# What only some commands import, by its module.
_PACKAGES = {
    "backports": "backports.zstd",
    **{name: name for name in ("huggingface_hub", "jinja2", "plotly", "rich", "tokenizers")},
}


def explain_missing(error: Exception) -> str | None:
    """For an environment that was put together without pip's resolver."""
    if not isinstance(error, ModuleNotFoundError):
        return None
    package = _PACKAGES.get((error.name or "").partition(".")[0])
    return package and f"sennit: this needs a package that is missing; run `pip install {package}`"


def _remedy(error: ImportError) -> str:
    if error.name == "numpy":
        return "run `pip install numpy`"
    if isinstance(error, ModuleNotFoundError):
        return "its core is not built for this Python; run `make`, or `pip install .`"
    for library, (debian, conda) in _LIBRARIES.items():
        if library in str(error):
            return (
                f"load the module that it was built with, or install {debian} (Debian, Ubuntu) "
                f"or {conda} (conda-forge)"
            )
    return "load the modules that it was built with, or install it again here"


try:
    importlib.import_module("sennit._core")
    importlib.import_module("numpy")
except ImportError as error:
    raise ImportError(f"Sennit cannot start: {error}; {_remedy(error)}") from None
