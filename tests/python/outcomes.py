"""Runs many cases in one job, and puts each one's tensors together from all ranks' pieces."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from harness import NO_MODEL, on_ranks, tiny
from sennit import Error, Trainer, _core
from sketches import Sketched, sketch

STATE = ("weight", "adam_mean", "adam_variance")
_RESULT = ("step", "loss", "grad_norm", "lr", "skipped", "validation_loss")


@dataclass
class Outcome:
    summary: str = ""
    results: dict = field(default_factory=dict)
    """By step."""
    tensors: dict = field(default_factory=dict)
    """By step and slot, then by name."""
    error: str | None = None


def observe(ranks, cases, **options):
    """The Outcomes of a mapping of cases, by the same keys.

    A case is changes to the tiny config, and may also have:
      sketch    the model, by its name in sketches.py
      batches   the tokens and targets of each step, in place of data.train
      slots     what to read besides the saved state and the gradients
      state     the saved state, where that is not AdamW's
      watch     the steps after which to read the tensors; 0 is the start. Otherwise all from 1 on.
    """
    with tempfile.TemporaryDirectory() as folder:
        arguments = (list(cases.values()), folder)
        reports = (
            [_run_all(*arguments)]
            if ranks == 1
            else on_ranks(ranks, _run_all, *arguments, **options)
        )
        values = [np.load(Path(folder, f"{rank}.npy")) for rank in range(ranks)]
    return Outcomes(dict(zip(cases, zip(*reports, strict=True), strict=True)), values)


class Outcomes:
    def __init__(self, reports, values):
        self._reports, self._values = reports, values

    def __getitem__(self, case):
        """Fails unless all ranks report the same, and copies of an element have the same bits."""
        outcome = self.attempt(case)
        assert outcome.error is None, outcome.error
        return outcome

    def attempt(self, case):
        first, *others = reports = self._reports[case]
        for other in others:
            assert repr(other["results"]) == repr(first["results"]), "the ranks disagree"
            assert other["error"] == first["error"]
        pieces = {}
        for report, values in zip(reports, self._values, strict=True):
            for step, slot, name, rows, cols, start in report["pieces"]:
                shape = rows[1] - rows[0], cols[1] - cols[0]
                piece = values[start : start + shape[0] * shape[1]].reshape(shape)
                pieces.setdefault((step, slot, name), []).append((rows, cols, piece))
        results = {result["step"]: result for result in first["results"]}
        outcome = Outcome(first["summary"], results, error=first["error"])
        for (step, slot, name), parts in pieces.items():
            whole = _join(parts, f"the {slot} of {name} at step {step}")
            outcome.tensors.setdefault((step, slot), {})[name] = whole
        return outcome


def _join(parts, what):
    shape = max(rows[1] for rows, _, _ in parts), max(cols[1] for _, cols, _ in parts)
    whole, seen = np.zeros(shape, "u4"), np.zeros(shape, bool)
    for rows, cols, piece in parts:
        box, bits = (slice(*rows), slice(*cols)), piece.view("u4")
        assert not (seen[box] & (whole[box] != bits)).any(), f"copies of {what} differ"
        whole[box], seen[box] = bits, True
    assert seen.all(), f"no rank holds a part of {what}"
    return whole.view("f4")


def _run_all(cases, folder):
    reports, values = [], bytearray()
    for case in cases:
        reports.append({"summary": "", "results": [], "pieces": [], "error": None})
        try:
            _run(dict(case), reports[-1], values, folder)
        except Error as error:
            reports[-1]["error"] = f"{type(error).__name__}: {error}"
    np.save(Path(folder, f"{_core.rank()}.npy"), np.frombuffer(values, "f4"))
    return reports


def _run(case, report, values, folder):
    name, batches, watched = (case.pop(key, None) for key in ("sketch", "batches", "watch"))
    slots = (*case.pop("state", STATE), *case.pop("slots", ()))
    model = None if name is None else Sketched(sketch(name))

    def watch(step):
        if step in watched if watched is not None else step > 0:
            for slot in (*slots, "gradient") if report["results"] else slots:
                for parameter, rows, cols, piece in trainer._run.held(slot):
                    report["pieces"].append((step, slot, parameter, rows, cols, len(values) // 4))
                    values.extend(piece.tobytes())

    def share(batch):
        return np.split(np.array(batch), trainer.data_ranks)[trainer.data_rank]

    config = tiny({"run.dir": f"{folder}/run"}, NO_MODEL if model else {}, case)
    with Trainer(config, model) as trainer:
        report["summary"] = trainer.summary
        watch(trainer.steps_done)
        steps = trainer if batches is None else (trainer.step(*map(share, b)) for b in batches)
        for result in steps:
            report["results"].append({key: getattr(result, key) for key in _RESULT})
            report["results"][-1] |= result.metrics
            watch(result.step)


def assert_close(ours, theirs, tolerance, what):
    """Each tensor, to a share of its norm."""
    assert ours.keys() == theirs.keys()
    norms = {name: np.linalg.norm(tensor) for name, tensor in theirs.items()}
    floor = 1e-3 * np.linalg.norm(list(norms.values()))
    for name, tensor in theirs.items():
        # The terms of a key's bias cancel, wholly or nearly, so its weight shows their size.
        scale = max(norms[name], norms.get(name.replace("k.bias", "k.weight"), 0), floor)
        error = np.linalg.norm(ours[name] - tensor) / scale
        assert error <= tolerance, f"{what} of {name} is off by {error:.2g}"


def assert_matches(ours, theirs, tolerance=1e-5):
    """In the loss, the norm and every gradient, at each of our steps."""
    assert ours.results
    for step, result in ours.results.items():
        for key, value in result.items():
            expected = theirs.results[step][key]
            if isinstance(expected, float):
                assert abs(value - expected) <= tolerance * abs(expected), (
                    step,
                    key,
                    value,
                    expected,
                )
            else:
                assert value == expected, (step, key, value, expected)
    watched = [key for key in ours.tensors if key[1] == "gradient"]
    assert watched
    for key in watched:
        assert_close(ours.tensors[key], theirs.tensors[key], tolerance, f"step {key[0]}'s gradient")


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert ours[name].tobytes() == tensor.tobytes(), name


def assert_same_run(ours, theirs):
    """In every result and every watched tensor, bit for bit."""
    assert repr(ours.results) == repr(theirs.results)
    assert ours.tensors
    assert ours.tensors.keys() == theirs.tensors.keys()
    for key, tensors in theirs.tensors.items():
        assert_same_bits(ours.tensors[key], tensors)
