"""From a model's modules to the core's graphs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from sennit import _core
from sennit._core import Distribution, Saved
from sennit.nn.adapter import Adaptation
from sennit.nn.balancing import LoadBalancer
from sennit.nn.digest import TracedModel
from sennit.nn.functions import detach
from sennit.nn.init import Draws
from sennit.nn.losses import add_term
from sennit.nn.module import Model, Module, named
from sennit.nn.objective import TEACHER, Objective
from sennit.nn.recorder import Recorder, TensorAxis
from sennit.nn.router_settings import RouterSettings
from sennit.nn.tensor import Parameter, Tensor
from sennit.nn.unsupported import faults_in_one_line


def _check_arity(name: str, block: Module, tensors: int) -> None:
    if not isinstance(block, Module) or not hasattr(block, "forward"):
        raise _core.Refusal(f"{name} has to be an nn.Module with a forward")
    try:
        inspect.signature(block.forward).bind(*range(tensors))
    except TypeError as error:
        given = "the one tensor" if tensors == 1 else f"the {tensors} tensors"
        raise _core.Refusal(f"{name} cannot take {given} that it is given: {error}") from None


def _declare(
    traced: TracedModel, model: Module, init_std: float, adaptation: Adaptation, teacher: Module
) -> dict[object, int]:
    """Adds the parameters, and gives their ids."""
    ids: dict[object, int] = {}

    def add(name: str, each: Parameter, *, is_adapter: bool, frozen: bool, saved: Saved) -> None:
        if each in ids:
            return
        ids[each] = len(ids)
        axis = {None: None, "rows": 0, "columns": 1}[each._split]
        draws = each._init
        if not isinstance(draws, Draws):
            draws = Draws(Distribution.normal, each._mean, 1 if is_adapter else init_std)
        properties = (
            *(axis, each._heads or 0, draws.mean, each._init_scale * draws.deviation),
            *(frozen, is_adapter, each._experts or 0, draws.distribution.value),
            *(each._is_stacked_bias, each._lr_scale),
        )
        traced.declare(name, each.shape, saved, properties)

    for name, parameter in teacher.parameters().items():
        add(TEACHER + name, parameter, is_adapter=False, frozen=True, saved=Saved.never)
    for name, parameter in model.parameters().items():
        frozen = adaptation.freezes(parameter)
        saved = Saved.by_name if frozen and adaptation.names_base else Saved.whole
        add(name, parameter, is_adapter=False, frozen=frozen, saved=saved)
    for layer, adapter in adaptation.adapters.items():
        for end, parameter in adapter.parameters().items():
            add(f"{layer}.{end}", parameter, is_adapter=True, frozen=False, saved=Saved.whole)
    return ids


def _declare_routers(
    traced: TracedModel, balancers: Mapping[str, LoadBalancer], bias_rate: float
) -> dict[object, int]:
    for name, each in balancers.items():
        traced.add_router(name, each._experts, each._has_bias, bias_rate if each._has_bias else 0)
        if each._has_bias:
            traced.shapes[f"{name}.bias"] = (each._experts,)
    return {each: index for index, each in enumerate(balancers.values())}


def _start(
    root: Module,
    seq_len: int,
    init_std: float,
    adaptation: Adaptation,
    objective: Objective,
    runs: bool,
    balancing: RouterSettings,
    tensor_axis: TensorAxis,
) -> Recorder:
    traced, teacher = TracedModel(), objective.teacher
    ids = _declare(traced, root, init_std, adaptation, teacher.model if teacher else Module())
    adapters = adaptation.adapters.values()
    by_weight: dict[object, Callable[..., Tensor]] = {each.weight: each for each in adapters}
    balancers = named(root, LoadBalancer)
    balancing.require_effect([each._has_bias for each in balancers.values()])
    routers = _declare_routers(traced, balancers, balancing.bias_rate)
    names = {id(module): name for name, module in named(root, Module).items()}
    made = Recorder(seq_len, ids, traced, by_weight, runs, routers, balancing, names, tensor_axis)
    if teacher is not None:
        for name, each in named(teacher.model, LoadBalancer).items():
            made.fixed_biases[each] = teacher.router_biases.get(name, np.zeros(each._experts, "f"))
    return made


_Tensors = Sequence[Tensor]


def _trace_block(
    recorder: Recorder,
    name: str,
    block: Callable[..., object],
    widths: Sequence[int],
    carried: Sequence[int] = (),
    finish: Callable[[_Tensors, _Tensors], _Tensors] = lambda own, others: [*own, *others],
) -> list[int]:
    """`widths` are those of its inputs, and the result those of its outputs.

    Without any, it takes the tokens. A teacher's results are `carried` past it, after its own.
    """
    with recorder.block(name) as graph, faults_in_one_line(name):
        inputs = [
            Tensor(graph.input(i, _core.TOKENS, n)) for i, n in enumerate([*widths, *carried])
        ]
        result = block(*(inputs[: len(widths)] or [Tensor(graph.tokens())]))
        outputs = result if isinstance(result, tuple) else (result,)
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise _core.Refusal(f"{name} has to return a tensor or a tuple of tensors")
        if any(output._rows() < _core.TOKENS for output in outputs):
            raise _core.Refusal(
                f"the block '{name}' returns [routed rows]; pass them through nn.combine first"
            )
        others = [detach(each) for each in inputs[len(widths) :]]
        graph.outputs = [output._value() for output in finish(outputs, others)]
        return [output.features for output in outputs]


def _finish_head(
    recorder: Recorder, model: Model, objective: Objective, outputs: _Tensors, carried: _Tensors
) -> _Tensors:
    logits, *others = outputs
    if objective.output is not None:
        return [objective.output(logits), *others]
    if (loss := objective.loss or getattr(model, "loss", None)) is not None:
        taught = [objective.teacher.model.head(*carried)] if objective.teacher else []
        recorder.model.has_own_loss = True
        recorder.validates_metrics = objective.loss is not None
        recorder.validates_loss = objective.validates_loss
        add_term("", loss(logits, *taught), is_loss=True)
    return outputs


def _body_of(model: Model) -> dict[str, Module]:
    return {"embed": model.embed} | {f"blocks.{i}": block for i, block in enumerate(model.blocks)}


def trace_module(
    module: Callable[..., object], seq_len: int, init_std: float, widths: Sequence[int]
) -> TracedModel:
    """A module or a function by itself, as a model of one block."""
    root = module if isinstance(module, Module) else Module()
    plain = Adaptation(), Objective(), True, RouterSettings(), TensorAxis()
    recorder = _start(root, seq_len, init_std, *plain)
    _trace_block(recorder, getattr(module, "__name__", type(module).__name__), module, widths)
    return recorder.model


def check_model(model: Model) -> None:
    for part in ("embed", "blocks", "head"):
        if not isinstance(model, Model) or not hasattr(model, part):
            raise _core.Refusal(f"{type(model).__name__} has to be an nn.Model that sets {part}")
    if hasattr(model, "forward"):
        raise _core.Refusal(
            f"{type(model).__name__}.forward would never be called; an nn.Model runs its embed, "
            "blocks and head in turn, so move that code into them"
        )
    if len(model.blocks) > (most := _core.SHAPE_LIMITS["layers"]):
        raise _core.Refusal(f"the model has {len(model.blocks)} blocks, but the most is {most}")


def trace(
    model: Model,
    seq_len: int,
    init_std: float = 0,
    *,
    adaptation: Adaptation = Adaptation(),  # noqa: B008
    objective: Objective = Objective(),  # noqa: B008
    runs: bool = True,
    balancing: RouterSettings = RouterSettings(),  # noqa: B008
    tensor_axis: TensorAxis = TensorAxis(),  # noqa: B008
) -> TracedModel:
    """Runs each block's forward once, to record its graph.

    A model that never `runs` can be planned, and its constants have only their shapes.
    """
    check_model(model)
    recorder = _start(model, seq_len, init_std, adaptation, objective, runs, balancing, tensor_axis)
    carried: list[int] = []
    for name, block in _body_of(objective.teacher.model).items() if objective.teacher else ():
        carried = _trace_block(recorder, TEACHER + name, block, carried)
        recorder.model.teacher_blocks += 1
    widths: list[int] = []
    for name, block in _body_of(model).items():
        _check_arity(name, block, len(widths) or 1)
        widths = _trace_block(recorder, name, block, widths, carried)
    _check_arity("head", model.head, len(widths))
    finish = partial(_finish_head, recorder, model, objective)
    _trace_block(recorder, "head", model.head, widths, carried, finish)
    for name, each in named(model, LoadBalancer).items():
        if each not in recorder.called_balancers:
            raise _core.Refusal(f"{name} is never called, so it would balance nothing; remove it")
    return recorder.model
