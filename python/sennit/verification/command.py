"""The course of `sennit verify`, and what it prints."""

from collections.abc import Iterator

from sennit import _core
from sennit._core import Refusal
from sennit.blueprint import make_blueprint
from sennit.config import Config
from sennit.job import together
from sennit.verification import runs
from sennit.verification.comparison import Yardstick
from sennit.verification.job import Job
from sennit.verification.runs import LAST_STEP, SAVED_STEP, Run
from sennit.verification.scratch import config_in_scratch
from sennit.verification.shrinking import Sizes, settings_of, shrink, write_data
from sennit.verification.speeds import describe_speeds

# Rank 0 keeps some twenty copies of the parameters, and trains six steps alone.
_MOST_PARAMETERS = 500_000_000


def verify(config: Config) -> None:
    """Called by every rank. Raises an Error on all of them, which names the first difference."""
    with config_in_scratch(config) as config_file:
        job = Job.open(config, config_file)
        sizes = shrink(job)
        fault = find_fault(job, sizes)
        for title, text in describe_speeds(job, sizes):
            _say(title, text)
    if fault:
        raise _core.Error(f"this job does not match a single CPU rank: {fault}")
    _say("passed", "this job matches a single CPU rank")


def find_fault(job: Job, sizes: Sizes) -> str:
    """Trains a copy of these sizes, and gives every rank its first difference, or ''."""
    folder, shape = job.config_file.parent, sizes.shape
    _say(
        "copy",
        f"{shape.layers} layers {shape.hidden} wide, {shape.heads} heads ({shape.kv_heads} KV "
        f"heads) of size {shape.head_dim}, with random weights and data, in {folder}",
    )
    if job.config["parallel.compress"] != "none":
        _say("note", "parallel.compress changes the numbers, so the copy runs without it")
    together(lambda: write_data(job, sizes, LAST_STEP, folder) if _core.rank() == 0 else None)
    copy = settings_of(job, sizes, folder) | runs.SCHEDULE
    config = together(lambda: job.derive(shape, copy, runs.job_settings(folder)))
    model = together(lambda: _trace_copy(config))
    names = _core.trained_parameters(config._core, model)

    run = runs.run_job(config, names)
    for line in run.summary.splitlines():
        if not line.startswith(("data", "weights")):
            _say(line[:8], line[8:])
    exact, rounded = (
        runs.run_reference(job.derive(shape, copy, runs.reference_settings(folder, *each)), names)
        for each in (("fp32", None), ("fp8" if job.fp8_scaling else "bf16", job.fp8_scaling))
    )
    faults = []
    if exact and rounded:
        precision = job.precision
        if precision == "fp32" and job.config["optimizer.state"] == "bf16":
            precision = "bf16"
            _say("note", "the optimizer's state is in bf16, and so are the tolerances")
        if precision == "fp32" and _core.has_gradient_jumps(model):
            precision = "bf16"
            _say("note", "rounding can switch a ReLU off, so the tolerances are those of bf16")
        is_repeatable = not job.on_gpu or job.config["run.deterministic"]
        faults = list(_judge(run, Yardstick(exact, rounded, precision), is_repeatable))
    return _core.all_gather(faults[0] if faults else "")[0]


def _trace_copy(config: Config) -> _core.Model:
    remedy = "give model.layers, model.hidden and the other sizes of a small model of its kind"
    try:
        model = make_blueprint(config, None).model
    except Exception as error:  # A user's code has taken the real sizes, and fails on these.
        raise Refusal(f"the model cannot be shrunk ({error!r}); {remedy}") from None
    if (parameters := _core.count_parameters(model)) > _MOST_PARAMETERS:
        raise Refusal(
            f"the shrunken model has {parameters:,} parameters, and at most {_MOST_PARAMETERS:,} "
            f"can be verified; {remedy}"
        )
    return model


def _judge(run: Run, yardstick: Yardstick, is_repeatable: bool) -> Iterator[str]:
    """Prints a line for each comparison, and yields the faults in their order."""
    assert run.resumed is not None
    for title, when, differences in [
        ("step 1", "at step 1", yardstick.measure_first(run.first)),
        (f"step {LAST_STEP}", f"at step {LAST_STEP}", yardstick.measure_last(run.last)),
        ("resumed", f"after resuming step {SAVED_STEP}", yardstick.measure_last(run.resumed)),
    ]:
        if wrong := [each for each in differences if each.excess > 1]:
            _say(title, f"{len(wrong)} of {len(differences)} values differ; first, {wrong[0]}")
            yield f"{when}, {wrong[0]}"
        else:
            worst = max(differences, key=lambda each: each.excess)
            _say(title, f"all {len(differences)} values agree; at worst, {worst}")
    if run.strays:
        _say("copies", f"{len(run.strays)} replicas of weights differ; first, {run.strays[0]}")
        yield f"{run.strays[0]} is not the same as on other ranks"
    if is_repeatable:
        for name, values in run.last.weights.items():
            if values.tobytes() != run.resumed.weights[name].tobytes():
                yield f"after resuming step {SAVED_STEP}, {name} is not bitwise reproduced"


def _say(title: str, text: str) -> None:
    if _core.rank() == 0:
        print(f"{title:<8}{text}", flush=True)
