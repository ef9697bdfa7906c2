"""Run a program's steps on tensors."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.graph.views import View
from tilesched.autotune.backend.program import CopyBack, Eager, Expose, Launch, Program, Size, Step
from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import is_float
from tilesched.ir.expr import Expr, Var
from tilesched.ir.signature import Values
from tilesched.runtime.formulas import formulas
from tilesched.torch.shapes import named_variables

Buffers = dict[str, Any]
Action = Callable[[Buffers, Values], None]
Function = Callable[..., Any]
"""Called like a kernel."""


class Executor:
    """A function of a list of inputs, which it empties, so that each tensor is freed after its last use."""

    def __init__(self, program: Program, functions: Mapping[str, Function]) -> None:
        self.program, self._loads_early = program, any(launch.constants for launch in program.launches)
        kept = {x.name for x in program.outputs if isinstance(x, Node)}
        last = {name: step for step in program.steps for name in (*_given_by(step), *step.reads)}
        dead: dict[Step, list[str]] = {step: [] for step in program.steps}
        for name in last.keys() - kept:
            dead[last[name]].append(name)
        self._actions = [(_action(program, step, functions), dead[step]) for step in program.steps]

    def __call__(self, inputs: list[Any]) -> list[Any]:
        buffers, values = dict(zip(self.program.inputs, inputs, strict=True)), Values()
        inputs.clear()
        if self._loads_early:  # no kernel overlaps one of PyTorch's, so all that may write the inputs has then ended
            torch.zeros(1, device=self.program.device)
        for action, dead in self._actions:
            action(buffers, values)
            for name in dead:
                del buffers[name]
        return [buffers[x.name] if isinstance(x, Node) else x for x in self.program.outputs]


def _given_by(step: Step) -> Sequence[str]:
    return step.outputs if isinstance(step, Launch) else [step.name]


def _numbers(expressions: Sequence[Expr]) -> Callable[[Values], list[Any]]:
    compute = formulas(expressions)
    if any(e.variables for e in expressions):
        return compute
    constants = compute({})
    return lambda _: constants


def _viewer(view: View) -> Callable[[Buffers, Values], Any]:
    name, shape, strides = view.buffer, _numbers(view.shape), _numbers(view.strides)
    return lambda buffers, values: buffers[name].as_strided(shape(values), strides(values))


def _action(program: Program, step: Step, functions: Mapping[str, Function]) -> Action:
    name = step.name
    match step:
        case Launch():
            return _launch(step, functions[step.kernel_name], program.device)
        case Eager():
            return _eager(step, program.module)
        case Size():
            size = _numbers([step.value])
            return lambda buffers, values: buffers.__setitem__(name, int(size(values)[0]))
        case Expose(view=View() as view):
            viewer = _viewer(view)  # detached, since autograd treats an output that is a view differently
            return lambda buffers, values: buffers.__setitem__(name, viewer(buffers, values).detach())
        case CopyBack(reads=[target, source]):

            def copy_back(buffers: Buffers, _: Values) -> None:
                buffers[name] = old = buffers[target]
                old.copy_(buffers[source].as_strided(old.shape, old.stride()))

            return copy_back
    return lambda buffers, _: buffers.__setitem__(name, buffers[step.reads[0]])


def _eager(step: Eager, module: torch.fx.GraphModule) -> Action:
    node, name = step.node, step.name
    strides, shape = (_numbers(x) if x else None for x in (step.strides, step.shape))

    def run(buffers: Buffers, values: Values) -> None:
        if node.op == "call_function":
            arguments, keywords = map_arg((node.args, node.kwargs), lambda x: buffers[x.name])
            buffers[name] = node.target(*arguments, **keywords)
        elif node.op == "get_attr":
            buffers[name] = operator.attrgetter(node.target)(module)
        for var, dimension in step.binds:
            value = buffers[name] if dimension is None else buffers[name].shape[dimension]
            values[var] = _as_value_of(var, value.item() if isinstance(value, torch.Tensor) else value)
        if shape and list(buffers[name].shape) != shape(values):
            raise ArgumentError(
                f"{nodes.origin(node).target} gave the shape {list(buffers[name].shape)}, and {shape(values)} when "
                "traced. Correct the operator's fake implementation, or call it under torch.compiler.disable."
            )
        if strides:
            buffers[name] = _with_strides(buffers[name], strides(values))

    return run


def _as_value_of(var: Var, number: Any) -> Any:
    if is_float(var.dtype):
        return number
    if number > var.greatest:
        raise ArgumentError(
            f"A symbolic size is {number:,}, and kernels take at most {var.greatest:,}. Compile with dynamic=False."
        )
    return int(number)


def _with_strides(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A few of PyTorch's kernels lay their result out otherwise than they promise while a graph is traced.

    A backward pass may get such a result as an input.
    """
    if x.stride() == tuple(strides) or not x.numel():
        return x
    if all(own == wanted or n == 1 for own, wanted, n in zip(x.stride(), strides, x.shape, strict=True)):
        return x
    distinct = tuple(slice(None) if stride else slice(1) for stride in strides)
    result = x.new_empty_strided(x.shape, strides)
    result[distinct] = x[distinct]
    return result


def _launch(step: Launch, function: Function, device: torch.device) -> Action:
    signature, viewers, outputs = step.operator.signature, list(map(_viewer, step.inputs)), step.outputs
    names = [variable.name for variable in named_variables(signature)]
    floats = {name: var for name in names if isinstance(var := step.variables[name], Var) and is_float(var.dtype)}
    names = [name for name in names if name not in floats]
    integers = _numbers([step.variables[name] for name in names])

    def run(buffers: Buffers, values: Values) -> None:
        inputs = [viewer(buffers, values) for viewer in viewers]
        scalars = {name: values[var] for name, var in floats.items()}
        scalars.update(zip(names, integers(values), strict=True))
        results = function(device, inputs, scalars)
        buffers.update(zip(outputs, results if isinstance(results, tuple) else (results,), strict=True))

    return run
