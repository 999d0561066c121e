"""Each command's arguments and help."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from sennit import _core, launch
from sennit.cli import commands
from sennit.config import require_utf8

_CLUSTER_HELP = "dgx-a100, dgx-h100, dgx-h200 or a cluster file (default: this machine)"
_EMA_HELP = "use the EMA weights (optimizer.ema)"
_MODEL_HELP = "the class of a custom model"
_RANKS_HELP = "the number of ranks, or world size (default: 1)"
_RUN_HELP = "a run directory, for its newest checkpoint, or DIR@STEP"
_TOKENIZER_HELP = "bytes, a hub name, a folder or a tokenizer.json"


def _at_least(least: int, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < 2**31:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and 2^31")
        return kind(text)

    return number


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1")
    return float(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # A rank that has joined the job leaves it with the others, after rank 0 has spoken.
        if launch.under_launcher() and _core.rank() != 0:
            self.exit(2)  # as argparse does
        super().error(message)


class _ShowVersion(argparse.Action):
    """argparse's own action wants the version beforehand, which would slow every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        import importlib.metadata

        print(f"sennit {importlib.metadata.version('sennit')}")
        parser.exit()


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    top = _Parser(prog="sennit", description="Trains language models.")
    top.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    subparsers = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, act: Callable[..., None], text: str) -> Callable[..., object]:
        parser = subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        parser.set_defaults(act=act)
        return parser.add_argument

    add = command("prepare", commands.prepare, "tokenize text into Megatron's token files")
    add("inputs", nargs="+", metavar="INPUT", help="text, JSON(L) or Parquet; a folder; a glob")
    add("-o", dest="output", required=True, metavar="PREFIX", help="write PREFIX.{bin,idx,json}")
    add("--tokenizer", default="bytes", help=f"{_TOKENIZER_HELP} (default: bytes)")
    add("--field", default="text", help="the JSON key or column with the text (default: text)")
    text = "stop at a record that cannot be read, or skip and count it (default: error)"
    add("--bad-records", choices=("error", "skip"), default="error", help=text)

    def with_config(add: Callable[..., object], others: str = "") -> Callable[..., object]:
        add("config", metavar="CONFIG", help=f"a YAML file{others}")
        text = "config overrides, such as optimizer.lr=1e-4"
        add("overrides", nargs="*", default=[], metavar="key=value", help=text)
        return add

    text = "train a small copy of the job, and check it against a single CPU rank"
    for add in (
        with_config(
            command("train", commands.train, "train, or resume from the checkpoint in run.dir"),
            ", or a run directory",
        ),
        of_eval := with_config(
            command("eval", commands.evaluate, "compute loss and perplexity on data.validation"),
            ", a run directory, or DIR@STEP",
        ),
        with_config(command("verify", commands.verify, text)),
        command("doctor", commands.doctor, "check versions, devices, CPU binding and a collective"),
    ):
        add("-n", dest="ranks", type=_at_least(1), metavar="N", help="start N ranks with mpirun")
    of_eval("--ema", action="store_true", help=_EMA_HELP)

    add = with_config(command("batch", commands.batch, "print the samples of one training step"))
    add("--step", type=_at_least(1), required=True, metavar="N", help="the step, counted from 1")

    text = "predict memory and step time, without running the job"
    add = with_config(command("plan", commands.plan, text))
    add("--ranks", type=_at_least(1), default=1, metavar="N", help=_RANKS_HELP)
    add("--cluster", metavar="NAME|FILE", help=_CLUSTER_HELP)
    text = "search for the fastest parallel layout; keys given as overrides stay fixed"
    add("--search", action="store_true", help=text)
    add("--json", action="store_true", help="print the plan as one JSON object")
    add("--trace", type=Path, metavar="FILE", help="write the simulated step as a Perfetto trace")

    text = "print the instructions that one rank runs in a step"
    add = with_config(command("explain", commands.explain, text))
    add("--ranks", type=_at_least(1), default=1, metavar="N", help=_RANKS_HELP)
    add("--rank", type=_at_least(0), default=0, metavar="R", help="the rank to print (default: 0)")
    text = "the ranks on each node (default: all on one)"
    add("--node-ranks", type=_at_least(1), metavar="G", help=text)

    text = "benchmark this machine or allocation, and write a cluster file for sennit plan"
    add = command("calibrate", commands.calibrate, text)
    add("-o", dest="output", type=Path, required=True, metavar="FILE", help="the file to write")
    text = "the directories to benchmark for NVMe offload, as in offload.dir (default: .)"
    add("--nvme", nargs="+", default=["."], metavar="DIR", help=text)

    text = "rank runs, and write an HTML page with their curves, memory and timelines"
    add = command("report", commands.report, text)
    add("runs", nargs="+", metavar="DIR", help="a run directory")
    text = "the page to write (default: report.html)"
    add("-o", dest="output", type=Path, default="report.html", metavar="FILE", help=text)
    add("--cluster", metavar="NAME|FILE", help=f"for the predicted timeline: {_CLUSTER_HELP}")
    add("--model", metavar="FILE.py:CLASS", help=f"{_MODEL_HELP}, for the predicted timeline")

    text = "submit a Slurm job that saves and requeues; options after -- are for sbatch"
    add = with_config(command("submit", commands.submit, text))
    add("--nodes", type=_at_least(1), required=True, metavar="N", help="the number of nodes")
    add("--ranks-per-node", type=_at_least(1), metavar="N", help="one for each GPU (default: 1)")
    text = "a shell script that the job sources first, such as one that loads modules"
    add("--setup", type=Path, metavar="FILE", help=text)
    text = "how many times to requeue after a crash (default: 3)"
    add("--restarts", type=_at_least(0), default=3, metavar="N", help=text)
    text = "save a checkpoint this long before the time limit (default: 300)"
    add("--notice", type=_at_least(1), default=300, metavar="SECONDS", help=text)
    add("--dry-run", action="store_true", help="print the job's script, and submit nothing")

    add = command("generate", commands.generate, "generate text from a run or a published model")
    text = f"{_RUN_HELP}; or the folder or hub name of a model or an adapter"
    add("run", metavar="RUN|MODEL", help=text)
    add("--prompt", required=True, metavar="TEXT", help="the text to continue, or a chat message")
    add("--tokens", type=_at_least(1), default=256, help="the limit on new tokens (default: 256)")
    add("--temperature", type=_at_least(0, float), default=0.8, help="0 is greedy (default: 0.8)")
    add("--top-k", type=_at_least(1), default=40, help="top-k sampling (default: 40)")
    add("--top-p", type=_share, default=1, help="nucleus sampling, after --top-k (default: 1)")
    text = "apply the chat template (default: only if the run was trained on chats)"
    add("--chat", action=argparse.BooleanOptionalAction, help=text)
    add("--seed", type=_at_least(0), default=1, help="the seed for sampling (default: 1)")
    add("--tokenizer", help=f"for a checkpoint that has none: {_TOKENIZER_HELP}")
    add("--model", metavar="FILE.py:CLASS", help=_MODEL_HELP)
    add("--base", metavar="MODEL", help="the base model of a LoRA run or adapter, if it has moved")

    add = command("export", commands.export, "write a checkpoint as a Hugging Face folder")
    add("run", metavar="RUN", help=_RUN_HELP)
    text = "more checkpoints, to export the average of all their weights"
    add("others", nargs="*", default=[], metavar="RUN", help=text)
    add("-o", dest="output", required=True, metavar="DIR", help="the folder to write")
    add("--ema", action="store_true", help=_EMA_HELP)
    text = "the dtype of the weights (default: the run's precision)"
    add("--dtype", choices=["float32", "bfloat16", "float16"], help=text)
    add("--adapter", action="store_true", help="export only the LoRA adapter, in PEFT's format")
    add("--base", metavar="MODEL", help="the run's model.pretrained, if it has moved")
    text = "leave out the base model's untrained parts, such as a vision tower"
    add("--text-only", action="store_true", help=text)

    add = command("checkpoints", commands.checkpoints, "list a run's checkpoints")
    add("run_dir", metavar="DIR", help="a run directory")
    add("--verify", action="store_true", help="read every file, and verify its checksums")
    return top, dict(subparsers.choices)


def parse(words: Sequence[str]) -> argparse.Namespace:
    top, by_name = _parsers()
    try:
        # A corpus's files may have any names, and `prepare` does not record them.
        require_utf8([] if words and words[0] == "prepare" else words)
    except _core.Refusal as refusal:
        top.error(str(refusal))
    if words and words[0] == "submit":
        end = words.index("--") if "--" in words else len(words)
        rest = argparse.Namespace(sbatch_options=words[end + 1 :])
        return by_name["submit"].parse_intermixed_args(words[1:end], rest)
    if words and words[0] in by_name:  # so that overrides may follow -n too
        return by_name[words[0]].parse_intermixed_args(words[1:])
    return top.parse_args(words)
