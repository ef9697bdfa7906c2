"""Launch fast path for PyTorch tensors whose layout matches an earlier call."""

import copy
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from tilesched.runtime import driver
from tilesched.runtime.arrays import View
from tilesched.runtime.autograd import observer
from tilesched.runtime.binding import bytes_of, same_layout
from tilesched.runtime.launch import Launches, launch_error
from tilesched.runtime.plan import Plan
from tilesched.runtime.resizing import Checked, Resizer

_MOST_LAYOUTS = 1024
_FIELDS = 6  # for each tensor in a key

Key = tuple[Any, ...]
"""The number of inputs, the named values as text, and each tensor's shape, strides, dtype, device, negation and
`requires_grad`."""

Run = Callable[["_Layout", Sequence[Any], Sequence[Any] | None, dict[str, Any] | None, bool], Any]
"""Makes a call of one layout, and returns its results; or None, having launched nothing.

It takes the layout, the inputs, the tensors of `out=`, the named values, and whether the tensors are known to match.
"""


def _shortcut(torch: Any, name: str) -> Any:
    """A helper of `torch.compile`'s generated code, or None: they are private, and may go."""
    return getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), name, None)


def _never(*arrays: Any) -> bool:
    return False


def _matcher(torch: Any, arrays: Sequence[Any]) -> Callable[..., bool]:
    """A test that tensors match `arrays` in all but their addresses. It fails if one tensor is passed twice.

    The test also compares the thread's dispatch keys, so it fails under any `observer` but a dispatch mode.
    It aborts the process on a tensor without strides.
    """
    if not (guards := _shortcut(torch, "TensorGuards")):
        return _never
    sizes, strides = [list(array.shape) for array in arrays], [list(array.stride()) for array in arrays]
    check: Callable[..., bool] = guards(*arrays, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return check


def _in_place_matcher(torch: Any, arrays: Sequence[Any], inputs: int) -> Callable[..., bool]:
    """As `_matcher`, but the outputs that are also inputs in `arrays` must be those inputs again."""
    twins = {n: m for m in range(inputs) for n in range(inputs, len(arrays)) if arrays[n] is arrays[m]}
    if not twins:
        return _matcher(torch, arrays)
    distinct = [n for n in range(len(arrays)) if n not in twins]
    matches = _matcher(torch, [arrays[n] for n in distinct])
    return lambda *given: all(given[n] is given[m] for n, m in twins.items()) and matches(*[given[n] for n in distinct])


def _span(view: View) -> tuple[int, int]:
    """The byte range of `view`, relative to its pointer."""
    reached = bytes_of(view)
    return reached.start - view.pointer, reached.stop - view.pointer


class _Form(NamedTuple):
    """What the code of a `Run` depends on. Tensors are numbered: the inputs, the outputs, the workspace."""

    inputs: int
    given: int
    """The caller supplies so many tensors."""
    public: int
    """The number of inputs and outputs."""
    has_workspace: bool
    has_scalars: bool = False
    requires_grad: bool = False
    updates: tuple[tuple[int, int, bool], ...] = ()
    """An output, the input that it updates, and whether they have the same shape and strides."""
    clashes: tuple[tuple[int, int, bool], ...] = ()
    """An output, another tensor that it must not overlap, and whether the two may be exactly one."""


_RUN = """
def bind(torch, api, empty_here):
    types, forward_ad = (torch.Tensor, torch.nn.Parameter), torch.autograd.forward_ad
    dispatch_modes, bump_versions = torch._C._len_torch_dispatch_stack, torch._C._increment_version
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    current_context, launch, is_only_gpu = api.cuCtxGetCurrent, api.cuLaunchKernelEx, torch.cuda.device_count() == 1

    def run(layout, inputs, outputs, scalars, is_matched):
        if {differs}:
            return None
        {unpack}
        if {is_foreign}:
            return None
        try:
            {read_pointers}
        except RuntimeError:  # it has no storage, and perhaps no strides
            return None
        if dispatch_modes() or forward_ad._current_level >= 0 or not (is_matched or layout.matches({given})):
            return None
        {alias}
        if {is_refused}:
            return None
        launches = layout.launches
        device, held = launches.device, launches.pointers
        empty = empty_here if empty_here and (is_only_gpu or current_device() == device) else layout.empty
        {allocate}
        stream = current_stream(device)
        if int(current_context()[1]) == layout.context:  # Launches.__call__, inlined
            with launches.lock:
                if {cannot_move}:
                    return None
                if stream != launches.stream:
                    launches.use_stream(stream)
                for config, function, arguments in launches.calls:
                    if status := launch(config, function, arguments, 0)[0]:
                        raise launch_error(status)
        elif not launches([{pointers}], stream):
            return None
        {bump}
        return {results}

    return run
"""


@cache
def _unrolled(form: _Form) -> Callable[..., Run]:
    """Compile `_RUN` for a form, which spares each call the loops over its tensors. Only numbers are pasted in.

    Tensor n is `xn`, and its address `pn`. A workspace outlives the launches, and is then freed in stream order.
    """
    inputs, given, updates = range(form.inputs), range(form.given), {n: source for n, source, _ in form.updates}
    outputs, tensors = range(form.inputs, form.public), range(form.public + form.has_workspace)
    has_out = form.given > form.inputs
    written = [*given[form.inputs :], *updates.values()]
    new = [n for n in tensors[form.given :] if n not in updates]

    def each(pattern: str, numbers: Iterable[int], separator: str = ", ") -> str:
        return separator.join(pattern.format(n=n) for n in numbers)

    differs = [
        f"len(inputs) != {form.inputs}",
        f"outputs is None or len(outputs) != {len(outputs)}" if has_out else "outputs is not None",
        "repr(scalars) != layout.scalars" if form.has_scalars else "scalars",
    ]
    refusals = ["torch.is_grad_enabled()"] if form.requires_grad else []
    refusals += [f"x{n}.is_inference() and not torch.is_inference_mode_enabled()" for n in written]
    refusals += [f"p{n} != p{source}" if is_alike else "True" for n, source, is_alike in form.updates]
    for k, (n, other, may_be_one) in enumerate(form.clashes):
        overlap = f"p{n} - p{other} in layout.overlaps[{k}]"
        refusals.append(f"{overlap} and p{n} != p{other}" if may_be_one else overlap)
    distinct = f"*{{{each('id(x{n}): x{n}', written)}}}.values()" if len(written) > 1 else each("x{n}", written)
    source = _RUN.format(
        differs=" or ".join(differs),
        unpack=f"[{each('x{n}', inputs)}] = inputs" + (f"; [{each('x{n}', outputs)}] = outputs" if has_out else ""),
        is_foreign=each("type(x{n}) not in types or x{n}.is_nested", given, " or "),
        read_pointers=each("p{n} = x{n}.data_ptr()", given, "; "),
        given=each("x{n}", given),
        alias="; ".join(f"x{n}, p{n} = x{source}, p{source}" for n, source in updates.items() if not has_out),
        is_refused=" or ".join(refusals) or "False",
        allocate=each("x{n} = empty(*layout.allocations[{n}]); p{n} = x{n}.data_ptr()", new, "; "),
        cannot_move=each("p{n} != held[{n}] and not launches.move({n}, p{n})", tensors, " or "),
        pointers=each("p{n}", tensors),
        bump=f"bump_versions([{distinct}])" if written else "",
        results=each("x{n}", outputs),
    )
    namespace: dict[str, Any] = {"launch_error": launch_error}
    exec(compile(source, "<tilesched fast path>", "exec"), namespace)
    bind: Callable[..., Run] = namespace["bind"]
    return bind


def _bound(form: _Form) -> Run:
    torch = sys.modules["torch"]
    return _unrolled(form)(torch, driver.api(), _shortcut(torch, "_empty_strided_cuda"))


class _Layout:
    """The prepared launches for one `Key`, and the `Run` that patches a call's addresses into their arguments.

    The caller supplies the tensors in the key. The rest are allocated, with all workspaces in one allocation.
    """

    def __init__(self, key: Key, plan: Plan, call: Checked, run_of: Callable[[_Form], Run]) -> None:
        torch, signature, views = sys.modules["torch"], plan.signature, call.views
        inputs, self.scalars, given = key[0], key[1], len(key) // _FIELDS
        self.matches: Callable[..., bool] = _never
        self.misses, self.context = 0, int(driver.primary_context(call.device))
        self.launches = Launches(signature, call.variant, call.values, call.functions, call.device)
        names = [tensor.name for tensor in (*signature.inputs, *signature.outputs)]
        updated = {inputs + output: source for output, source in signature.updated.items()}
        spans = {n: _span(views[n]) for n in (*range(given), *updated)} if updated or given > inputs else {}
        pairs = [(n, m) for n in spans for m in spans if n >= inputs and m < n and m != updated.get(n)]
        self.overlaps = tuple(range(spans[m][0] - spans[n][1] + 1, spans[m][1] - spans[n][0]) for n, m in pairs)
        """For each clash, the pointer differences at which its tensors overlap."""
        self.allocations = {
            n: (views[n].shape, views[n].strides, getattr(torch, views[n].dtype))
            for n in range(given, len(names))
            if n not in updated
        }
        """The shape, strides and dtype of each new tensor."""
        if has_workspace := bool(call.variant.workspaces):
            self.allocations[len(names)] = (self.launches.workspace_bytes,), (1,), torch.uint8
        in_place = call.variant.in_place
        clashes = tuple((n, m, (names[n], names[m]) in in_place and same_layout(views[n], views[m])) for n, m in pairs)
        updates = tuple((n, source, same_layout(views[n], views[source])) for n, source in updated.items())
        self.form = _Form(
            inputs, given, len(names), has_workspace, bool(key[1]), any(key[7::_FIELDS]), updates, clashes
        )
        self.run = run_of(self.form)

    def missed(self, arrays: Sequence[Any]) -> None:
        """Note that `matches` failed on arrays of this layout, as on entering or leaving inference mode.

        The matcher is rebuilt with exponential backoff, since a call that passes one tensor twice never matches.
        """
        self.misses += 1
        if self.misses.bit_count() == 1:
            self.matches = _in_place_matcher(sys.modules["torch"], arrays, self.form.inputs)

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        return sys.modules["torch"].empty_strided(shape, strides, dtype=dtype, device=self.launches.device)


class FastPath:
    """One kernel's cache of checked calls. Threads and streams can share it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._layouts: dict[Key, _Layout] = {}
        self._resizers: dict[object, Resizer] = {}
        self._run_of = cache(_bound)
        self.last: _Layout | None = None
        """The layout to try before `look_up`."""

    def look_up(
        self, inputs: Sequence[Any], outputs: Sequence[Any] | None, scalars: dict[str, Any]
    ) -> tuple[Any, Key | None]:
        """The results, or None if the call needs the slow path; and the key under which to `remember` it.

        The key holds everything that the checks read except addresses. Only plain PyTorch tensors have one.
        """
        if not inputs or not (torch := sys.modules.get("torch")):
            return None, None
        arrays, types = (*inputs, *outputs) if outputs else inputs, (torch.Tensor, torch.nn.Parameter)
        for array in arrays:
            if type(array) not in types or array.layout is not torch.strided or array.is_nested:
                return None, None
        if torch.autograd.forward_ad._current_level >= 0 or observer():
            return None, None
        key = _key(arrays, len(inputs), repr(scalars) if scalars else "")
        if (layout := self._layouts.get(key) or self._resized(key)) is None:
            return None, key
        results = layout.run(layout, inputs, outputs, scalars, True)
        if results is not None and layout is self.last:
            layout.missed(arrays)
        self.last = layout
        return results, key

    def remember(self, key: Key, call: Checked, named: Collection[str]) -> None:
        if len(self._resizers) >= _MOST_LAYOUTS:
            self._resizers = {}
        self._resizers.setdefault(_kind(key), Resizer(self._plan, named)).remember(call)
        self.last = self._add(key, call)

    def launcher(self, called: Sequence[Any], inputs: Sequence[Any], result: Any) -> Callable[..., Any] | None:
        """A launcher for other tensors with the layout of `inputs`. It returns None for tensors that do not match.

        A wrapper can use it to skip its own checks and reshaping. `called` are the tensors that the kernel got, with
        the one output if that was given. The wrapper's `inputs` and `result` must be views of those and of the output,
        and the result a new, dense array in some order of its dimensions. Gradients must be disabled.
        """
        count = len(inputs)
        layout = self._layouts.get(_key(called, count, ""))
        if (
            layout is None
            or layout.form.updates
            or any(a.data_ptr() != b.data_ptr() for a, b in zip(called, inputs, strict=False))
        ):
            return None
        own, run = copy.copy(layout), self._run_of(_Form(count, count, count + 1, layout.form.has_workspace))
        own.matches = _matcher(sys.modules["torch"], inputs)
        own.allocations = layout.allocations | {count: (tuple(result.shape), result.stride(), result.dtype)}
        return lambda *arrays: run(own, arrays, None, None, False)

    def _resized(self, key: Key) -> _Layout | None:
        if (resizer := self._resizers.get(_kind(key))) is None:
            return None
        call = resizer.resized(key[2::_FIELDS], key[3::_FIELDS])
        return self._add(key, call) if call else None

    def _add(self, key: Key, call: Checked) -> _Layout:
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts = {}
        self._layouts[key] = layout = _Layout(key, self._plan, call, self._run_of)
        return layout


def _key(arrays: Sequence[Any], inputs: int, scalars: str) -> Key:
    parts: list[object] = [inputs, scalars]
    for array in arrays:
        parts += array.shape, array.stride(), array.dtype, array.get_device(), array.is_neg(), array.requires_grad
    return tuple(parts)


def _kind(key: Key) -> object:
    """`key` with ranks in place of shapes and strides, and without `requires_grad`."""
    return key[:2], tuple(map(len, key[2::_FIELDS])), key[4::_FIELDS], key[5::_FIELDS], key[6::_FIELDS]
