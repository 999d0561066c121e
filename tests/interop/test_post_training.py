"""Scores, samples, preferences and adapters of a published model, beside transformers and PEFT."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_transformers import RANDOM, RUN, TOLERANCE

from harness import ROOT, metrics, run_sennit
from sennit import Error, Scorer, Trainer, load_config
from sennit.cli import main
from sennit.data.chat_prompt import encode_chat_prompt
from sennit.data.tokenizer import load_tokenizer
from sennit.hf.folder import find_folder

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of Belgium?"


@pytest.fixture
def base(peer):
    Path("examples").symlink_to(ROOT / "examples")
    try:
        return find_folder(NAME, "model.pretrained", with_weights=True)
    except Error as error:
        pytest.skip(str(error))


def assert_same_log_probs(what, scorer, rows, theirs):
    ours = np.concatenate([each.log_probs for each in scorer.score(rows)])
    worst = np.abs(ours - np.concatenate(theirs)).max()
    print(f"{what}: {len(ours)} log-probabilities, off by at most {worst:.1e}")
    assert worst < TOLERANCE


def test_log_probabilities_and_greedy_samples_are_transformers(base, peer, text):
    scorer = Scorer(NAME, {"run.precision": "fp32"})
    rows = [scorer.encode(text[first:end]) for first, end in [(0, 30), (30, 230), (230, 1500)]]
    assert_same_log_probs("as published", scorer, rows, peer("log_probs", base, rows))

    chat = encode_chat_prompt(load_tokenizer(NAME), "Explain in two sentences why it rains.")
    for prompt in (rows[1], chat):
        theirs = peer("greedy", base, prompt, 60)
        ours = list(scorer.generate(prompt, 60))
        print(f"{len(ours)} greedy tokens: {scorer.decode(ours)!r}")
        assert ours == (theirs[:-1] if theirs[-1] == scorer.eos_id else theirs)
    words = ["generate", NAME, "--chat", "--prompt", QUESTION, "--temperature", "0"]
    answer = peer("generate", base, [{"role": "user", "content": QUESTION}], 256)
    assert run_sennit(*words).stdout == answer.removesuffix("<|im_end|>") + "\n"


def test_dpo_raises_the_held_out_margin_and_its_adapter_goes_to_peft_and_back(base, peer, text):
    assert main(["train", str(ROOT / "configs/smollm2-dpo.yaml"), "run.dir=run"]) == 0
    first, *_, last = metrics()
    print({key: value for key, value in last.items() if key.startswith("validation")})
    assert first["loss"] == pytest.approx(np.log(2)) == first["initial_validation_loss"]
    assert last["validation/margin"] > 1
    assert last["validation/accuracy"] > 0.9

    assert main(["export", "run", "-o", "ours", "--adapter"]) == 0
    scorer = Scorer("run")
    rows = [scorer.encode(text[:300])]
    assert_same_log_probs("in PEFT", scorer, rows, peer("log_probs", base, rows, Path("ours")))
    peer("adapt", base, Path("theirs"), {}, Path("ours"))
    start = {"model.pretrained": NAME, "lora.adapter": "theirs", "run.dir": "again"}
    with Trainer(load_config(ROOT / "configs/smollm2-sft.yaml", start)) as trainer:
        theirs = peer("log_probs", base, rows, Path("theirs"))
        assert_same_log_probs("back from PEFT", Scorer(trainer), rows, theirs)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama 3", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama 2", {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
        ("qwen2", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_that_peft_made_is_trained_on_and_goes_back(name, settings, peer):
    base, theirs, ours = Path("base"), Path("theirs"), Path("ours")
    peer("make", base, *RANDOM[name], "20KB")
    peer("adapt", base, theirs, settings)
    rows = np.random.default_rng(0).integers(101, size=(4, 30)).tolist()
    assert_same_log_probs("as made", Scorer(theirs), rows, peer("log_probs", base, rows, theirs))

    start = {"model.pretrained": base, "lora.adapter": theirs, "optimizer.lr": 0.01}
    with Trainer(
        load_config(None, RUN | start | {"data.train": None, "data.validation": None})
    ) as trainer:
        trainer.step(rows, rows)
        trainer.save()
    assert main(["export", "run", "-o", "ours", "--adapter"]) == 0
    assert_same_log_probs("trained on", Scorer("run"), rows, peer("log_probs", base, rows, ours))


def test_new_tokens_reach_peft_and_transformers(base, peer):
    new = ["data.add_tokens=[<think>, </think>]", "lora.modules_to_save=[embed_tokens]"]
    short = ["run.dir=run", "train.steps=2", "data.validation=null", "log=null"]
    assert main(["train", str(ROOT / "configs/smollm2-sft.yaml"), *new, *short]) == 0
    assert main(["export", "run", "-o", "adapter", "--adapter"]) == 0
    assert main(["export", "run", "-o", "merged"]) == 0
    scorer, text = Scorer("run"), "Well <think>why not</think> yes"
    rows = [scorer.encode(text)]
    assert rows[0] == peer("encode", Path("merged"), text)
    assert {49152, 49153} < set(rows[0])
    assert_same_log_probs("merged", scorer, rows, peer("log_probs", Path("merged"), rows))
    assert_same_log_probs(
        "in PEFT", scorer, rows, peer("log_probs", base, rows, Path("adapter"), 49154)
    )


def write_tasks():
    """One of each kind of request that the harness makes."""
    pairs = map(json.loads, (ROOT / "examples/data/pairs.jsonl").read_text().splitlines())
    asked = [(pair["prompt"][0]["content"], pair["chosen"][0]["content"]) for pair in pairs][-15:]
    records = [
        {
            "question": question,
            "choices": [asked[(i + n) % 15][1] for n in range(3)],
            "answer": answer,
        }
        for i, (question, answer) in enumerate(asked)
    ]
    Path("tasks").mkdir()
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, records)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}}}
    common |= {"test_split": "test", "doc_to_text": "Q: {{question}}\nA:"}
    tasks = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
        "loglikelihood": {"doc_to_target": " {{answer}}"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{question}} {{answer}}"},
        "generate_until": {
            "doc_to_target": " {{answer}}",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
        },
    }
    for kind, keys in tasks.items():
        task = common | {"task": kind, "output_type": kind} | keys
        Path(f"tasks/{kind}.yaml").write_text(json.dumps(task))
    return ",".join(tasks)


def test_the_evaluation_harness_scores_a_run_as_it_does_the_export(base, request):
    if importlib.util.find_spec("lm_eval") is None:
        pytest.skip("lm-eval is not installed beside Sennit")
    short = ["run.dir=run", "train.steps=3", "data.validation=null", "log=null"]
    assert main(["train", str(ROOT / "configs/smollm2-sft.yaml"), *short]) == 0
    assert main(["export", "run", "-o", "merged"]) == 0
    tasks = ["--tasks", write_tasks(), "--include_path", "tasks"]

    def scores(name, *command):
        offline = os.environ | {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": "cache"}
        subprocess.run([*command, *tasks, "--output_path", name], check=True, env=offline)
        [file] = Path(name).rglob("results*.json")
        results = json.loads(file.read_text())["results"]
        return {
            f"{task} {key}": value
            for task, numbers in results.items()
            for key, value in numbers.items()
            if isinstance(value, float) and "stderr" not in key
        }

    adapter = sys.executable, "examples/lm_eval_adapter.py", "--model", "sennit"
    ours = scores("ours", *adapter, "--model_args", "source=run")
    harness = request.config.getoption("peer"), "-m", "lm_eval", "--model", "hf", "--device", "cpu"
    theirs = scores("theirs", *harness, "--model_args", "pretrained=merged,dtype=float32")
    print(*(f"{key}: {ours[key]:.6g}, {theirs[key]:.6g}" for key in theirs), sep="\n")
    assert ours == pytest.approx(theirs, rel=TOLERANCE)
