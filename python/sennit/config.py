"""The run config, which the core parses and checks."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sennit import _core
from sennit.sealed import Sealed


class Config(Sealed):
    """A run's settings, checked and resolved. `config["optimizer.lr"]` gives one."""

    _instead = 'give load_config an override, such as {"optimizer.lr": 1e-4}'

    def __init__(self, core: _core.Config) -> None:
        self._core = core
        self._sections: dict[str, dict[str, Any]] = json.loads(core.to_json())

    def __getitem__(self, key: str) -> Any:
        """None for a key that is unset or `auto`."""
        section, _, name = key.partition(".")
        if name not in self._sections.get(section, {}):
            raise KeyError(key)
        return self._sections[section][name]

    @property
    def _job_dir(self) -> str:
        """`run.dir`, or an island's own directory within that."""
        return self._core.job_dir()

    def __str__(self) -> str:
        return self._core.to_yaml()


def load_config(
    path: str | os.PathLike[str] | None = None, overrides: Mapping[str, object] | None = None
) -> Config:
    """Reads a YAML file, if there is one, and applies overrides such as {"parallel.tensor": 2}."""
    words = as_overrides(overrides or {})
    file = None if path is None else os.fspath(path)
    require_utf8([file or "", *words])
    return read_config(file, words)


def read_config(path: str | None, overrides: Sequence[str] = ()) -> Config:
    """The same, with overrides as the command line has them: `key=value`."""
    return Config(_core.load_config(path, overrides))


def as_overrides(settings: Mapping[str, object]) -> list[str]:
    return [f"{key}={_as_yaml(value)}" for key, value in settings.items()]


def literal(path: str | os.PathLike[str]) -> str:
    """The value of a config key that stands for exactly this path."""
    return os.fspath(path).replace("$", "$$")


def require_utf8(words: Iterable[str]) -> None:
    """Configs and checkpoints are UTF-8, and so is every path and setting that they may record."""
    for word in words:
        try:
            word.encode()
        except UnicodeEncodeError:
            raise _core.Refusal(f"{word!a} is not UTF-8; rename or retype it") from None


def _as_yaml(value: object) -> str:
    def plain(other: object) -> object:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if hasattr(other, "tolist"):  # NumPy's numbers
            return other.tolist()
        raise _core.Refusal(f"{other!r} cannot be the value of a config key")

    return json.dumps(value, ensure_ascii=False, default=plain)
