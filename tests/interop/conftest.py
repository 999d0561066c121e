import json
import subprocess
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--peer", required=True, help="a Python with PyTorch, transformers and PEFT")
    parser.addoption("--text", required=True, type=Path, help="English prose, of 10 kB or more")


@pytest.fixture(scope="session")
def text(request):
    with request.config.getoption("text").open(encoding="utf-8-sig") as file:
        return file.read(20_000)


@pytest.fixture(scope="session")
def oracle(request):
    """One process serves all tests, since it takes far longer to start than to answer."""
    command = [request.config.getoption("peer"), Path(__file__).with_name("peer.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        yield job


@pytest.fixture
def peer(oracle, text, tmp_path, monkeypatch):
    """Calls a function of peer.py. The test works in a new folder."""
    monkeypatch.chdir(tmp_path)

    def call(name, *arguments):
        line = json.dumps([name, arguments], default=lambda path: str(path.absolute()))
        print(line, file=oracle.stdin, flush=True)
        answer = json.loads(oracle.stdout.readline() or '{"error": "the peer has ended"}')
        assert "error" not in answer, answer["error"]
        return answer["result"]

    return call
