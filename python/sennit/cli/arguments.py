"""Each command's arguments and help."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from sennit import _core, launch
from sennit.cli import commands
from sennit.config import require_utf8

_EMA_HELP = "take the weights that optimizer.ema has averaged"
_RUN_HELP = "a run directory, for its newest checkpoint, or DIR@STEP"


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

    add = command("prepare", commands.prepare, "turn text into token files")
    add("inputs", nargs="+", metavar="INPUT", help="text, JSON(L) or Parquet; a folder; a glob")
    add("-o", dest="output", required=True, metavar="PREFIX", help="of the .bin, .idx and .json")
    add("--tokenizer", default="bytes", help="bytes, a hub name, a folder or a tokenizer.json")
    add("--field", default="text", help="the key or column of a record's text")
    add("--bad-records", choices=("error", "skip"), default="error", help="what becomes of them")

    def with_config(add: Callable[..., object], others: str = "") -> Callable[..., object]:
        add("config", metavar="CONFIG", help=f"a YAML file{others}")
        add("overrides", nargs="*", default=[], metavar="key=value")
        return add

    for add in (
        with_config(
            command("train", commands.train, "train, or resume what run.dir holds"),
            ", or a run directory",
        ),
        of_eval := with_config(
            command("eval", commands.evaluate, "loss and perplexity on data.validation"),
            ", a run directory, or DIR@STEP",
        ),
        with_config(command("verify", commands.verify, "hold a small copy of a job to one rank")),
        command("doctor", commands.doctor, "check versions, devices, bindings and a collective"),
    ):
        add("-n", dest="ranks", type=_at_least(1), help="start so many ranks with mpirun")
    of_eval("--ema", action="store_true", help=_EMA_HELP)

    add = with_config(command("batch", commands.batch, "print what a step trains on"))
    add("--step", type=_at_least(1), required=True, metavar="N")

    add = with_config(command("plan", commands.plan, "memory and step time, without running"))
    add("--ranks", type=_at_least(1), default=1, metavar="N", help="the job's size (1)")
    add("--cluster", metavar="NAME|FILE", help="dgx-a100, dgx-h100, dgx-h200; else this machine")
    add("--search", action="store_true", help="choose a layout; keys given here stay fixed")
    add("--json", action="store_true", help="print one JSON object")
    add("--trace", type=Path, metavar="FILE", help="write the simulated step, for Perfetto")

    add = with_config(command("explain", commands.explain, "print the program of one rank"))
    add("--ranks", type=_at_least(1), default=1, metavar="N", help="the job's size (1)")
    add("--rank", type=_at_least(0), default=0, metavar="R", help="whose program (0)")

    add = command("calibrate", commands.calibrate, "measure this machine or job for sennit plan")
    add("-o", dest="output", type=Path, required=True, metavar="FILE", help="the cluster file")
    add("--nvme", nargs="+", default=["."], metavar="DIR", help="as offload.dir would be (.)")

    add = command("report", commands.report, "write one HTML page of curves, memory and timelines")
    add("runs", nargs="+", metavar="DIR", help="a run directory")
    add("-o", dest="output", type=Path, default="report.html", metavar="FILE", help="(report.html)")
    add("--cluster", metavar="NAME|FILE", help="to plan for, as in sennit plan; else this machine")
    add("--model", metavar="FILE.py:CLASS", help="to plan a model of your own")

    text = "submit a Slurm job that saves and requeues; options after -- are for sbatch"
    add = with_config(command("submit", commands.submit, text))
    add("--nodes", type=_at_least(1), required=True, metavar="N")
    add("--ranks-per-node", type=_at_least(1), metavar="N", help="one for each GPU (1)")
    add("--setup", type=Path, metavar="FILE", help="a shell script to source first, for modules")
    add("--restarts", type=_at_least(0), default=3, metavar="N", help="after crashes (3)")
    add("--notice", type=_at_least(1), default=300, metavar="SECONDS", help="to save in (300)")
    add("--dry-run", action="store_true", help="print the job's script, and submit nothing")

    add = command("generate", commands.generate, "sample from a run or a published model")
    add(
        "run",
        metavar="RUN|MODEL",
        help=f"{_RUN_HELP}; a model's or an adapter's folder or hub name",
    )
    add("--prompt", required=True, metavar="TEXT")
    add("--tokens", type=_at_least(1), default=256, help="the most to add (256)")
    add("--temperature", type=_at_least(0, float), default=0.8, help="0 is greedy (0.8)")
    add("--top-k", type=_at_least(1), default=40, help="draw among the likeliest (40)")
    add("--top-p", type=_share, default=1, help="and among the fewest with this probability (1)")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="prompt through the chat template (if the run was trained on chats)",
    )
    add("--seed", type=_at_least(0), default=1)
    add("--tokenizer", help="where the checkpoint names none")
    add("--model", metavar="FILE.py:CLASS", help="for a model of your own")
    add("--base", metavar="MODEL", help="where the model under a LoRA run or an adapter is now")

    add = command("export", commands.export, "write a Hugging Face folder")
    add("run", metavar="RUN", help=_RUN_HELP)
    add(
        "others",
        nargs="*",
        default=[],
        metavar="RUN",
        help="more steps, to export the mean of them all",
    )
    add("-o", dest="output", required=True, metavar="DIR")
    add("--ema", action="store_true", help=_EMA_HELP)
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="the training's by default")
    add("--adapter", action="store_true", help="a LoRA run's adapter alone, as PEFT reads it")
    add("--base", metavar="MODEL", help="where the model that the run began from is now")
    add("--text-only", action="store_true", help="leave out the rest of such a model")

    add = command("checkpoints", commands.checkpoints, "list a run's checkpoints")
    add("run_dir", metavar="DIR", help="a run directory")
    add("--verify", action="store_true", help="check every byte")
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
