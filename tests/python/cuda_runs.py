"""Short training runs on the CUDA back end, held to the CPU's."""

import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

import sennit
from harness import on_ranks, tiny
from sennit import Trainer, _core

MASKED = {"data.train": "documents", "data.document_mask": True}
MODELS = {
    "llama": {},
    "gpt2": {"model.family": "gpt2", "model.kv_heads": None, "model.dropout": 0.1},
    "qwen2 in bf16": {
        "model.family": "qwen2",
        "model.tie_embeddings": True,
        "run.precision": "bf16",
    },
    "mistral in bf16": {
        "model.family": "mistral",
        "model.sliding_window": 5,
        "run.precision": "bf16",
    },
    "documents in bf16": MASKED | {"run.precision": "bf16"},
}
EVERY_AXIS = {"parallel.tensor": 2, "parallel.pipeline": 2, "parallel.zero": 3}
_SHORT = {
    "run.precision": "fp32",
    "model.layers": 2,
    "model.init_std": 0.1,
    "train.steps": 3,
    "train.micro_batch": 2,
    # With the usual eps, Adam makes a whole step of a gradient that is only rounding. A bias starts
    # at zero and so is all steps: eps has to exceed its gradients, or their rounding is magnified.
    "optimizer.eps": 1e-2,
    "optimizer.lr": 0.01,
}
# As shares of a tensor's norm. In bf16, the roundings on a path through the model add up to 2%.
_TOLERANCE = {"fp32": 2e-5, "bf16": 0.05}


def package_with(folder, plugin):
    """Links the package into `folder`, beside this plug-in or none. Returns the environment."""
    package = Path(folder, "sennit")
    package.mkdir(parents=True)
    for file in Path(sennit.__file__).parent.iterdir():
        if file.name != "libsennit_cuda.so":
            (package / file.name).symlink_to(file)
    if plugin:
        (package / "libsennit_cuda.so").symlink_to(plugin)
    # An editable install has a finder that would take no notice of PYTHONPATH.
    Path(folder, "sitecustomize.py").write_text(
        "import sys\n"
        "sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in f.__module__]"
    )
    return {"PYTHONPATH": str(Path(folder).absolute())}


def train(settings, environment):
    """One rank's view of a run. A variable's value may hold `{rank}`."""
    variables = {name: value.format(rank=_core.rank()) for name, value in environment.items()}
    config = tiny(_SHORT, {"run.device": "cuda"}, settings)
    with mock.patch.dict(os.environ, variables), Trainer(config) as trainer:
        steps = [(step.loss, step.grad_norm) for step in trainer]
        tensors = {"losses": [loss for loss, _ in steps], "norms": [norm for _, norm in steps]}
        for name in _core.trained_parameters(config._core, trainer._model):
            tensors[name] = trainer.parameter(name).tolist()
            tensors[f"gradient of {name}"] = trainer.gradient(name).tolist()
        return {"summary": trainer.summary, "tensors": tensors}


def _train_each(cases):
    outcomes = [
        train(settings | {"run.dir": f"runs/{index}"}, environment)
        for index, (settings, environment) in enumerate(cases)
    ]
    return outcomes if _core.rank() == 0 else None


def train_on(ranks, cases, env=None, **options):
    """Runs each pair of settings and variables in one new job, and returns rank 0's outcomes."""
    shutil.rmtree("runs", ignore_errors=True)
    return on_ranks(ranks, _train_each, cases, env=env, **options)[0]


def train_on_cpu(settings):
    """On one rank and in fp32, so that a run in bf16 answers for its own roundings alone."""
    shutil.rmtree("runs", ignore_errors=True)
    kept = {k: v for k, v in settings.items() if not k.startswith(("parallel.", "offload."))}
    return train(kept | {"run.device": "cpu", "run.dir": "runs", "run.precision": "fp32"}, {})


def error_of(outcome, reference):
    """The largest error of any tensor, as a share of its norm."""
    errors = []
    for name, expected in reference["tensors"].items():
        # Softmax ignores a key's bias, so its gradient is rounding alone, or nearly so.
        if not name.endswith("k.bias"):
            difference = np.subtract(outcome["tensors"][name], expected)
            errors.append(np.linalg.norm(difference) / np.linalg.norm(expected))
    return float(np.nan_to_num(np.max(errors), nan=np.inf))


def tolerance_of(settings):
    return _TOLERANCE[settings.get("run.precision", "fp32")]
