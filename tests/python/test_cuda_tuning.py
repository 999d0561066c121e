"""Post-training, decoding and islands on the CUDA back end's host harness."""

import pytest

from cuda_runs import train_on
from harness import finish, on_ranks, run_sennit, start, write_config
from modern_models import FAMILIES
from sennit import Scorer
from test_cuda import ORDERS, assert_matches_cpu, needs_harness, on_harness  # noqa: F401
from test_distillation import DISTILL, publish_teacher
from test_islands import assert_same_bits, weights
from test_preferences import DPO, write_pairs


@needs_harness
def test_preferences_and_distillation_train_as_the_cpu_does(on_harness):  # noqa: F811
    write_pairs("pairs.jsonl", 6, seed=1)
    publish_teacher({"model.layers": 1})
    pairs = {key: DPO[key] for key in DPO if key.startswith(("data.", "model.vocab"))}
    small = {"model.layers": 1, "train.global_batch": 2}
    configs = [small | pairs | {"data.validation": None}, small | DISTILL]
    outcomes = train_on(1, [(settings, ORDERS[0]) for settings in configs], on_harness)
    for settings, outcome in zip(configs, outcomes, strict=True):
        assert_matches_cpu([outcome], settings)


def decode_and_score(device):
    scorer = Scorer("taught", {"run.device": device, "run.precision": "fp32"})
    prompt = [3, 1, 4, 1, 5, 9, 2]
    return list(scorer.generate(prompt, 5)), scorer.score([prompt])[0].log_probs


@needs_harness
def test_decoding_and_scoring_give_what_the_cpu_does(on_harness):  # noqa: F811
    publish_teacher(FAMILIES["qwen3_5"])
    [(tokens, log_probs)] = on_ranks(1, decode_and_score, "cuda", env=on_harness)
    expected = decode_and_score("cpu")
    assert tokens == expected[0]
    assert log_probs == pytest.approx(expected[1], rel=2e-5)


@needs_harness
def test_islands_on_a_gpu_and_on_a_cpu_agree_on_each_anchor(on_harness):  # noqa: F811
    small = {"model.layers": 1, "train.steps": 2, "train.global_batch": 2, "checkpoint.every": 9}
    config = write_config(small, {"islands.count": 2, "islands.every": 1})
    other = start("-m", "sennit", "train", config, "islands.index=1")
    on_gpu = "islands.index=0", "run.device=cuda", "run.precision=bf16"
    run_sennit("train", config, *on_gpu, env=on_harness)
    finish(other)
    assert_same_bits(weights("run/island-0"), weights("run/island-1"))
