"""What each command does, once its arguments are parsed."""

import json
import math
import os
import re
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path

from sennit import _core, launch
from sennit.cli.progress import show_progress
from sennit.cli.run_config import read_for_evaluation, read_for_training
from sennit.config import Config, read_config
from sennit.files import write_text
from sennit.job import together
from sennit.output import say
from sennit.trainer import Trainer, open_run

# These say how a run is computed, kept and watched, and not what it learns.
_SAME_EXPERIMENT = (
    *(f"{section}." for section in ("parallel", "offload", "checkpoint", "log", "debug")),
    *(f"run.{key} " for key in ("dir", "device", "threads", "timeout", "deterministic")),
    *(f"train.{key} " for key in ("micro_batch", "recompute", "max_skipped_steps")),
    *("data.cache ", "lora.save_base ", "islands.wait ", "islands.min_count "),
)


def _load(
    arguments: Namespace, command: str, read: Callable[[str, Sequence[str]], Config]
) -> Config:
    """The config, on every rank. With -n it is checked here, and the command starts again."""
    config = together(lambda: read(arguments.config, arguments.overrides))
    # mpirun takes a lone ":" for its own.
    file = "./:" if arguments.config == ":" else arguments.config
    if command == "train" and config["islands.count"] > 1 and config["islands.index"] is None:
        from sennit.cli.islands import train_all

        sys.exit(train_all(config, [file, *arguments.overrides], arguments.ranks or 1))
    if arguments.ranks is not None and (arguments.ranks > 1 or launch.under_launcher()):
        saves = command == "train" and config["checkpoint.every"] != 0
        flags = ["--ema"] if command == "eval" and arguments.ema else []
        launch.relaunch(arguments.ranks, [command, file, *arguments.overrides, *flags], saves)
    return config


@contextmanager
def _saving_on_interrupt() -> Iterator[None]:
    """The first Ctrl-C stops the run with a checkpoint, and the second ends it at once."""
    before = signal.getsignal(signal.SIGINT)
    if before != signal.SIG_IGN:  # as a shell leaves it for a job in the background
        _core.catch_interrupts()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def train(arguments: Namespace) -> None:
    config = _load(arguments, "train", read_for_training)

    def require_data() -> None:
        if config["data.train"] is None:
            raise _core.Refusal("there is nothing to train on; set data.train")

    together(require_data)
    saves = config["checkpoint.every"] != 0
    if saves:
        _core.catch_stop_signals()  # already, since fetching a model may take long
    with Trainer(config) as trainer, _saving_on_interrupt() if saves else nullcontext():
        if trainer.steps_done >= trainer.last_step:
            together(lambda: _require_same_experiment(trainer, config))
        if trainer.rank != 0:
            for _ in trainer:
                pass
            return
        say(trainer.summary.rstrip())
        if trainer.steps_done >= trainer.last_step:
            print(f"nothing to do: the run is at step {trainer.steps_done}")
            return
        last = trainer.last_step
        show_progress(trainer, trainer.steps_done, last)
    kept = "weights and metrics" if saves else "metrics, and with checkpoint.every=0 no weights,"
    say(f"done at step {last}: the {kept} are in {config._job_dir}")


def _require_same_experiment(trainer: Trainer, config: Config) -> None:
    """A sweep that keeps one run.dir would otherwise seem to have tried each of its settings."""
    changes = re.findall(r"^changed +(\w+\.\w+ was .*)", trainer.summary, re.MULTILINE)
    if changes := [change for change in changes if not change.startswith(_SAME_EXPERIMENT)]:
        raise _core.Refusal(
            f"{config['run.dir']} is at step {trainer.steps_done} already, so nothing would be "
            f"trained with these settings: {'; '.join(changes)}. Give them a run.dir of their own"
        )


def evaluate(arguments: Namespace) -> None:
    config = _load(arguments, "eval", read_for_evaluation)
    run = open_run(config, None, training=False, ema=arguments.ema)
    if _core.rank() == 0:
        print(run.summary, end="", flush=True)
    result = run.evaluate()
    in_pairs = config["data.format"] == "preference"

    def describe(loss: float) -> str:
        return f"loss {loss:.6f}" + ("" if in_pairs else f"  perplexity {_perplexity(loss):.4f}")

    if _core.rank() == 0:
        unit = "pairs" if in_pairs else "tokens"
        metrics = "".join(f"  {name} {value:.4f}" for name, value in result.metrics.items())
        print(f"{describe(result.loss)}{metrics}  over {result.tokens} {unit}")
        for name, loss in result.losses.items():
            print(f"{name}: {describe(loss)}")


def _perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def verify(arguments: Namespace) -> None:
    from sennit.planner.plan import load_for_planning
    from sennit.verification.command import verify

    verify(_load(arguments, "verify", load_for_planning))


def batch(arguments: Namespace) -> None:
    from sennit.cli.batch import show_batch

    config = read_config(arguments.config, arguments.overrides)
    for line in show_batch(config, arguments.step):
        print(line)


def plan(arguments: Namespace) -> None:
    from sennit.planner.plan import load_for_planning, predict, search
    from sennit.planner.plan_text import describe

    config = load_for_planning(arguments.config, arguments.overrides)
    if arguments.search and arguments.trace:
        raise _core.Refusal("--trace needs one layout; drop --search, and give that layout's keys")
    # Python would not see Ctrl-C until the core returns, and a plan has nothing to save.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        if arguments.search:
            result = search(config, arguments.ranks, arguments.cluster, arguments.overrides)
        else:
            result = predict(config, arguments.ranks, arguments.cluster, bool(arguments.trace))
    finally:
        signal.signal(signal.SIGINT, handler)
    if launch.under_launcher() and _core.rank() != 0:
        return
    if arguments.trace:
        write_text(arguments.trace, json.dumps(result.pop("trace")))
    print(json.dumps(result) if arguments.json else describe(result))


def explain(arguments: Namespace) -> None:
    from sennit.cli.explain import explain
    from sennit.planner.plan import load_for_planning

    config = load_for_planning(arguments.config, arguments.overrides)
    explain(config, arguments.ranks, arguments.node_ranks, arguments.rank)


def calibrate(arguments: Namespace) -> None:
    from sennit.planner.calibrate import calibrate

    def check_output() -> None:
        if arguments.output.is_dir() or not os.access(arguments.output.parent, os.W_OK):
            raise _core.Refusal(
                f"cannot write {arguments.output}; name a file in a folder of yours"
            )

    together(check_output)
    text = calibrate(arguments.nvme)
    if _core.rank() == 0:
        write_text(arguments.output, text)
        print(f"wrote {arguments.output}; give it to sennit plan as --cluster")


def doctor(arguments: Namespace) -> None:
    from sennit.cli.doctor import examine

    if arguments.ranks is not None:
        launch.relaunch(arguments.ranks, ["doctor"])
    for line in examine():
        print(line)


def report(arguments: Namespace) -> None:
    from sennit.report.page import write_report

    print(write_report(arguments.runs, arguments.output, arguments.cluster, arguments.model))


def submit(arguments: Namespace) -> None:
    from sennit.cli.submit import Request, submit

    request = Request(**{field.name: getattr(arguments, field.name) for field in fields(Request)})
    print(submit(arguments.config, arguments.overrides, request, arguments.dry_run))


def prepare(arguments: Namespace) -> None:
    from sennit.data.prepare import prepare

    options = arguments.tokenizer, arguments.field, arguments.bad_records
    print(prepare(arguments.inputs, arguments.output, *options))


def generate(arguments: Namespace) -> None:
    from sennit.cli.generate import generate
    from sennit.inference.sampling import Sampling
    from sennit.inference.text import printable

    pieces = generate(
        arguments.run,
        arguments.prompt,
        tokens=arguments.tokens,
        sampling=Sampling(arguments.temperature, arguments.top_k, arguments.top_p),
        chat=arguments.chat,
        seed=arguments.seed,
        family=arguments.model,
        base=arguments.base,
        tokenizer_name=arguments.tokenizer,
    )
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()


def export(arguments: Namespace) -> None:
    from sennit.hf.export import export

    options = {name: getattr(arguments, name) for name in ("base", "text_only", "ema", "others")}
    print(
        export(arguments.run, Path(arguments.output), arguments.dtype, arguments.adapter, **options)
    )


def checkpoints(arguments: Namespace) -> None:
    from sennit.cli.checkpoints import list_checkpoints

    list_checkpoints(arguments.run_dir, arguments.verify)
