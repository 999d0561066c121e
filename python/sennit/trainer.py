"""The training loop, for Python."""

import difflib
import hashlib
import json
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Real
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sennit import _core, nn
from sennit._core import Evaluation, Refusal, StepResult
from sennit.agreement import require_same_config, require_same_model
from sennit.batches import Rows, rows_of_tokens
from sennit.blueprint import Blueprint, make_blueprint
from sennit.config import Config
from sennit.data.sources import require_long_samples, tokenize
from sennit.inference.samples import Samples
from sennit.job import first_rank_first, together
from sennit.nn.first_values import Bounds
from sennit.nn.running import cut, run_block
from sennit.output import warn
from sennit.sealed import Sealed
from sennit.trackers import Trackers

_MOST_STATE_BYTES = 16 << 20


def open_run(
    config: Config, model: nn.Model | None, training: bool, ema: bool = False
) -> _core.Trainer:
    """With `ema`, a run that does not train takes its checkpoint's averaged weights."""
    return _opener(config, _agreed_blueprint(config, model, training), training, ema)(False)


def prepare_run(
    config: Config, model: nn.Model | None, training: bool
) -> Callable[[bool], _core.Trainer]:
    """Called by every rank. The result opens the run: on all ranks, or given True, on one alone."""
    return _opener(config, _agreed_blueprint(config, model, training), training)


def _agreed_blueprint(config: Config, model: nn.Model | None, training: bool) -> Blueprint:
    require_same_config(config, training)
    if training:
        require_long_samples(config)
    blueprint = first_rank_first(lambda: make_blueprint(config, model))
    require_same_model(blueprint)
    return blueprint


def _opener(
    config: Config, blueprint: Blueprint, training: bool, ema: bool = False
) -> Callable[[bool], _core.Trainer]:
    data = tokenize(config, blueprint.tokenizer, training, on_all_ranks=True)
    return partial(
        _core.Trainer,
        config._core,
        blueprint.model,
        blueprint.description.to_json(blueprint.model.digests),
        blueprint.describe_tokenizer(),
        blueprint.attachments | (blueprint.tokenizer.files() if blueprint.tokenizer else {}),
        blueprint.first_weights,
        blueprint.notes,
        data,
        training,
        ema,
    )


class Trainer(Sealed):
    """Trains `model`, or the config's, from where `run.dir` left off.

    Under mpirun or srun each process is one rank, and every rank makes the same calls.
    After SIGUSR1 or SIGTERM to any rank, the next step saves instead and raises `SystemExit(75)`.
    """

    _instead = "its settings are those of its config, so make a new Trainer, which resumes the run"

    def __init__(self, config: Config, model: nn.Model | None = None) -> None:
        self._seq_len: int = config["data.seq_len"]
        self._trackers = together(lambda: Trackers(config))
        self._has_stepped = False
        self._masks_documents = config["data.document_mask"]
        if self._masks_documents is None:
            self._masks_documents = config["data.format"] != "tokens"
        blueprint = _agreed_blueprint(config, model, training=True)
        for warning in blueprint.warnings if _core.rank() == 0 else ():
            warn(warning)
        self._config, self._blueprint, self._model = config, blueprint, blueprint.model
        self._changes = 0
        # It comes first, so that the run is planned for the memory that it leaves.
        self._samples = Samples(config, blueprint) if config["log.samples"] else None
        self._open: _core.Trainer | None = _opener(config, blueprint, training=True)(False)
        self._state: dict[str, Any] = json.loads(self._open.callers_state or "{}")

    @property
    def _run(self) -> _core.Trainer:
        if self._open is None:
            raise Refusal("this Trainer is closed")
        # A traceback keeps its frames' variables, which must not keep the run open after `close`.
        return cast(_core.Trainer, weakref.proxy(self._open))

    @property
    def summary(self) -> str:
        """The model, the layout and the memory, as `sennit train` prints them."""
        return self._run.summary

    @property
    def rank(self) -> int:
        """This process's, in the job."""
        return _core.rank()

    @property
    def data_rank(self) -> int:
        """Which of the `data_ranks` equal shares of a batch is this rank's."""
        return self._run.data_ranks[0]

    @property
    def data_ranks(self) -> int:
        """The data-parallel size."""
        return self._run.data_ranks[1]

    @property
    def steps_done(self) -> int:
        """Of the run, those of earlier jobs included."""
        return self._run.steps_done

    @property
    def last_step(self) -> int:
        """The run's last step, or `train.stop_at` if that comes first."""
        return self._run.last_step

    @property
    def global_batch(self) -> int:
        """The samples of the next step, over all ranks. `train.batch_schedule` may change it."""
        return self._run.next_batch

    @property
    def state(self) -> dict[str, Any]:
        """A dict of your own, of up to 16 MiB of JSON, that checkpoints keep and a resume restores.

        A step saves what it held on rank 0 when the step was called, so update it before that.
        """
        return self._state

    def __iter__(self) -> Iterator[StepResult]:
        """Trains on `data.train` until `last_step`."""
        while self.steps_done < self.last_step:
            yield self.step()

    def step(
        self,
        tokens: ArrayLike | None = None,
        targets: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        documents: ArrayLike | None = None,
        columns: Mapping[str, ArrayLike] | None = None,
        lr: float | None = None,
    ) -> StepResult:
        """Trains on this data rank's share of your batch, or else on the next of `data.train`.

        Each array has `global_batch / data_ranks` rows, of up to `data.seq_len` each. A target of
        -100 does not count. Each counted token's loss and metrics are multiplied by its entry in
        `weights`, and their sum is divided by the number of those tokens. Under
        `data.document_mask`, a new document begins wherever `documents` changes. `columns` has
        such an array for each `nn.column` of the model. `lr` stands in for the schedule's learning
        rate in this step, and has to be the same on all ranks.
        """
        parts = tokens, targets, weights, documents, columns

        def check() -> Rows | None:
            if lr is not None and not (isinstance(lr, Real) and 0 <= lr < math.inf):
                raise Refusal(f"lr is a number from 0 up, not {lr!r}")
            self._hand_over_state()
            if all(each is None for each in parts):
                return None
            if tokens is None or targets is None:
                raise Refusal("a batch of your own needs both tokens and targets")
            if not isinstance(columns, Mapping | None):
                raise Refusal(f"columns are a dict of arrays, not {type(columns).__name__}")
            if unread := sorted(set(columns or ()) - self._model.columns):
                raise Refusal(f"the batch has the column '{unread[0]}', which no nn.column reads")
            others: dict[str, Any] = {"targets": targets, "weights": weights, "columns": columns}
            return self._rows(tokens, self._seq_len, documents, **others)

        # A plain step from the config's data needs no exchange of its own among the ranks.
        is_plain = all(each is None for each in (*parts, lr))
        rows = check() if is_plain else together(check, self._run)
        if lr is not None:
            _core.require_agreement([("the step's lr", repr(float(lr)))], "pass the same on each")
        if rows is None:
            return self._tracked(lambda: self._run.step(lr))
        return self._tracked(lambda: self._run.step_on(rows, lr))

    def _rows(
        self,
        tokens: ArrayLike,
        length: int,
        documents: ArrayLike | None,
        **others: Any,
    ) -> Rows:
        if documents is not None and not self._masks_documents:
            raise Refusal("documents are kept apart only under data.document_mask; set it to true")
        return rows_of_tokens(tokens, length, documents=documents, **others)

    def _hand_over_state(self) -> None:
        try:
            text = json.dumps(self._state, allow_nan=False) if self._state else ""
        except (TypeError, ValueError, RecursionError) as error:
            raise Refusal(f"Trainer.state has to be JSON: {error}") from None
        if len(text) > _MOST_STATE_BYTES:
            raise Refusal(f"Trainer.state takes over {_MOST_STATE_BYTES >> 20} MiB as JSON")
        if text and json.loads(text) != self._state:
            raise Refusal(
                "Trainer.state would change when saved as JSON; use lists, and strings as keys"
            )
        self._run.callers_state = text

    def _tracked(self, step: Callable[[], StepResult]) -> StepResult:
        """`step` must not hold the run itself, or a traceback would keep it open after `close`."""
        if not self._has_stepped and self.steps_done < self.last_step:
            together(lambda: self._trackers.start(self.steps_done + 1))
            self._has_stepped = True
            if self._samples and self._run.validate_start():
                self._show_samples()
        result = step()
        self._trackers.log(self._run.logged_line)
        if self._samples and result.validation_loss is not None:
            self._show_samples()
        return result

    def _show_samples(self) -> None:
        assert self._samples is not None and self._open is not None
        self._samples.show(self._open, self._changes)

    def evaluate(self, *, ema: bool = False) -> Evaluation:
        """The loss on `train.eval_batches` batches of each set of `data.validation`.

        With `ema`, it is that of the weights that `optimizer.ema` has averaged.
        """
        return self._run.evaluate_average() if ema else self._run.evaluate()

    def save(self) -> None:
        """Commits this step to `run.dir` before it returns, whatever `checkpoint.every` says."""
        together(self._hand_over_state, self._run)
        self._run.save()

    def parameters(self) -> dict[str, tuple[int, ...]]:
        """Each parameter's name and whole shape, in the model's order."""
        return {name: self._model.shapes[name] for name in self._model.parameter_names}

    def parameter(self, name: str) -> NDArray[np.float32]:
        """The whole logical tensor, on every rank."""
        return self._run.whole(name, "weight")

    def gradient(self, name: str) -> NDArray[np.float32]:
        """The same for the last step's gradient, before clipping."""
        return self._run.whole(name, "gradient")

    def set_parameter(self, name: str, values: ArrayLike) -> None:
        """Replaces the whole tensor, which every rank gives alike. Its optimizer state stays."""

        def check() -> NDArray[np.float32]:
            array, shape = np.asarray(values), self.parameters().get(name)
            if shape is None:
                raise Refusal(f"the model has no parameter '{name}'; see Trainer.parameters()")
            if array.shape != shape or array.dtype.kind not in "biuf":
                raise Refusal(
                    f"{name} is numbers of shape {shape}, not {array.dtype} {array.shape}"
                )
            return np.ascontiguousarray(array, np.float32)

        whole = together(check, self._run)
        digest = hashlib.blake2b(whole.data, digest_size=8).hexdigest()
        _core.require_agreement([("the new values", f"{name} {digest}")], "pass the same on each")
        self._run.set_parameter(name, whole)
        self._changes += 1

    def activation(
        self, name: str, tokens: ArrayLike, *, documents: ArrayLike | None = None
    ) -> NDArray[np.float32]:
        """What a module, such as `blocks.0.attention`, or an `nn.label` gives for these tokens.

        The result is [sequences, tokens, features], by the present weights. Each rank computes it
        for itself, in fp32 on its CPU and without dropout, with one block in memory at a time.
        """
        blocks = self._model.blocks

        def check() -> tuple[int, Rows]:
            known = {each: i for i, block in enumerate(blocks) for each in block.activations}
            if name not in known:
                near = ", ".join(difflib.get_close_matches(name, known, cutoff=0))
                raise Refusal(f"the model has no activation '{name}'; the nearest are {near}")
            self._rows(tokens, self._seq_len, documents)  # refuses what has no lengths
            length = max(map(len, cast(Any, tokens)), default=0)
            if length == 0:
                raise Refusal("an activation needs at least one token")
            return known[name], self._rows(tokens, length, documents)

        last, rows = together(check, self._run)
        values: list[NDArray[np.float32]] = []
        for index, block in enumerate(blocks[: last + 1]):
            whole = {each: self.parameter(each) for each in block.parameters}

            def read(each: str, *box: Bounds, whole: Any = whole) -> NDArray[np.float32]:
                """A router's bias is no block's parameter, and every rank has it."""
                return cut(whole[each] if each in whole else self.parameter(each), *box)

            wanted = [block.activations[name]] if index == last else block.outputs
            values = together(partial(run_block, self._model, index, values, wanted, rows, read))
        return values[0].reshape(*rows.tokens.shape, -1)

    def close(self) -> None:
        """Waits for the saves under way, but begins none. Frees the memory and `run.dir`."""
        try:
            if self._open is not None:
                self._open.finish_saving()
        finally:
            self._open = self._samples = None
            self._trackers.close()

    def __repr__(self) -> str:
        if self._open is None:
            return "Trainer(closed)"
        return f"Trainer(steps_done={self.steps_done}, last_step={self.last_step})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
