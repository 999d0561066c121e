import os

import pytest

from harness import write_data


def pytest_runtest_setup(item):
    if item.get_closest_marker("nodes") and os.geteuid() != 0:
        pytest.skip("only root can give ranks host names of their own")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Works in a new folder that holds the token files `train` and `validation`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    write_data()
    return tmp_path
