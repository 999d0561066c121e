"""`sennit generate`: its draws, and prompts through a chat template."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness import write_config
from published_tokenizers import BYTES, CHATML, PLAIN, write_files
from sennit.cli import main
from sennit.data.chat_prompt import encode_chat_prompt
from sennit.data.tokenizer import load_tokenizer
from sennit.inference.sampling import Sampling

pytestmark = pytest.mark.usefixtures("workspace")
SMALL = {"model.vocab": None, "model.layers": 1, "data.tokenizer": "words", "checkpoint.every": 99}


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(1, 4, 1), [0.15, 0.5, 0.05, 0.3]),
        (Sampling(1, 4, 0.7), [0, 0.625, 0, 0.375]),
        (Sampling(1, 2, 0.6), [0, 1, 0, 0]),
        (Sampling(0.5, 4, 0.7), [0, 25 / 34, 0, 9 / 34]),
        (Sampling(0, 4, 0.9), [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_truncated_softmax(sampling, shares):
    logits, dice = np.log(np.float32([0.15, 0.5, 0.05, 0.3])), np.random.default_rng(0)
    counts = np.bincount([sampling.draw(logits, dice) for _ in range(4000)], minlength=4)
    assert counts / 4000 == pytest.approx(shares, abs=0.03)
    assert list(counts == 0) == [share == 0 for share in shares]


def test_a_run_on_chats_answers_through_its_template(capsys):
    write_files("words", BYTES, PLAIN | {"chat_template": CHATML})
    tokenizer = load_tokenizer("words")
    prompt = tokenizer.decode(encode_chat_prompt(tokenizer, "a"), special=True)
    assert prompt == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"

    Path("chats.jsonl").write_text(json.dumps({"prompt": "a", "completion": "yes"}) + "\n")
    chats = {"data.format": "chat", "data.train": "chats.jsonl", "data.seq_len": 32}
    assert main(["train", write_config(SMALL, chats, {"train.steps": 60})]) == 0
    capsys.readouterr()
    words = ["generate", "run", "--prompt", "a", "--tokens", "9", "--temperature", "0"]
    assert main(words) == 0
    assert capsys.readouterr().out == "yes\n"
    assert main([*words, "--no-chat"]) == 0
    assert capsys.readouterr().out.startswith("a")


def test_a_chat_needs_a_template(capsys):
    write_files("words", BYTES, PLAIN)
    assert main(["train", write_config(SMALL)]) == 0
    assert main(["generate", "run", "--prompt", "a", "--chat"]) == 2
    assert "has no chat template" in capsys.readouterr().err
