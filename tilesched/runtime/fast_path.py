"""Launch fast path for PyTorch tensors whose layout matches an earlier call."""

import sys
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tilesched.errors import DeviceError
from tilesched.runtime import driver
from tilesched.runtime.arrays import View
from tilesched.runtime.autograd import observer
from tilesched.runtime.binding import bytes_of, same_layout
from tilesched.runtime.formulas import formulas
from tilesched.runtime.launch import Prepared
from tilesched.runtime.plan import Plan
from tilesched.runtime.resizing import Checked, Resizer

_MOST_LAYOUTS = 1024
_ALIGNMENT = 128  # bytes; guards give the same answer for addresses that differ by a multiple of this
_FIELDS = 6  # for each tensor in a key

Key = tuple[Any, ...]
"""The number of inputs, the named values as text, and each tensor's shape, strides, dtype, device, negation and
`requires_grad`."""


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


class _Layout:
    """The prepared launches for one `Key`. Each call patches its addresses into their arguments.

    The caller supplies the tensors in the key. The rest are allocated, with all workspaces in one allocation.
    """

    def __init__(self, key: Key, plan: Plan, call: Checked) -> None:
        torch, api, signature = sys.modules["torch"], driver.api(), plan.signature
        self.key, self.inputs, self.scalars, self.given = key, key[0], key[1], len(key) // _FIELDS
        self.torch, self.ordinal = torch, call.device
        self.matches: Callable[..., bool] = _never
        self.misses, self.lock, self.context = 0, threading.Lock(), int(driver.primary_context(call.device))
        self.launch, self.current_context = api.cuLaunchKernelEx, api.cuCtxGetCurrent
        self.current_device, self.current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        self.requires_grad, self.bump_versions = any(key[7::_FIELDS]), torch._C._increment_version
        self.empty_here = _shortcut(torch, "_empty_strided_cuda")
        with driver.using(call.device):  # encoding a tensor map needs a context, which a new thread lacks
            self.launches = [p for function in call.functions if (p := Prepared(function, call.values, 0)).clusters]
        self._use_stream(0)
        self.pointers = [view.pointer for view in call.views]
        self.patchers = [
            [patch for launch in self.launches for patch in launch.patchers(tensor.name)]
            for tensor in (*signature.inputs, *signature.outputs, *call.variant.workspaces)
        ]
        public = self.inputs + len(signature.outputs)
        views, names = call.views, [tensor.name for tensor in (*signature.inputs, *signature.outputs)]
        updated = {self.inputs + output: source for output, source in signature.updated.items()}
        self.written = [*range(self.inputs, self.given), *updated.values()]
        """The caller's tensors that a call overwrites."""
        self.updates = [(n, source, same_layout(views[n], views[source])) for n, source in updated.items()]
        spans = {n: _span(views[n]) for n in (*range(self.given), *updated)} if self.written else {}
        self.clashes = [
            (
                n,
                other,
                spans[other][0] - spans[n][1],
                spans[other][1] - spans[n][0],
                (names[n], names[other]) in call.variant.in_place and same_layout(views[n], views[other]),
            )
            for n in spans
            for other in spans
            if n >= self.inputs and other < n and other != updated.get(n)
        ]
        """An output, another array, the range of pointer differences at which they overlap, and if they may be one."""
        self.allocations: list[int | tuple[tuple[int, ...], tuple[int, ...], Any]] = [
            updated.get(n, (views[n].shape, views[n].strides, getattr(torch, views[n].dtype)))
            for n in range(self.given, public)
        ]
        """For each output that is not given, the input that it updates, or else its shape, strides and dtype."""
        *self.offsets, size = formulas([*call.variant.arena.offsets, call.variant.arena.size])(call.values)
        self.workspace = (size,), (1,), torch.uint8
        self.results = slice(self.inputs, public) if public > self.inputs + 1 else None

    def missed(self, arrays: Sequence[Any]) -> None:
        """Note that `matches` failed on arrays of this layout, as on entering or leaving inference mode.

        The matcher is rebuilt with exponential backoff, since a call that passes one tensor twice never matches.
        """
        self.misses += 1
        if self.misses.bit_count() == 1:
            self.matches = _in_place_matcher(self.torch, arrays, self.inputs)

    def run(self, given: Sequence[Any]) -> Any:
        """The results, or None if the call needs the slow path."""
        if self.requires_grad and self.torch.is_grad_enabled():
            return None
        written = list({id(given[n]): given[n] for n in self.written}.values()) if self.written else ()
        for output in written:
            if output.is_inference() and not self.torch.is_inference_mode_enabled():
                return None
        arrays = [*given]
        for allocation in self.allocations:
            arrays.append(given[allocation] if isinstance(allocation, int) else self.empty(*allocation))
        pointers = [array.data_ptr() for array in arrays]
        for n, source, is_alike in self.updates:
            if pointers[n] != pointers[source] or not is_alike:
                return None
        for n, other, low, high, may_be_one in self.clashes:
            if low < (distance := pointers[n] - pointers[other]) < high and (distance or not may_be_one):
                return None
        if not self.start(pointers):
            return None
        if written:
            self.bump_versions(written)
        return tuple(arrays[self.results]) if self.results else arrays[self.inputs]

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        if self.empty_here and self.current_device() == self.ordinal:
            return self.empty_here(shape, strides, dtype)
        return self.torch.empty_strided(shape, strides, dtype=dtype, device=self.ordinal)

    def start(self, pointers: list[int]) -> bool:
        """Launch on these inputs and outputs. False if one is null, or aligned differently from the checked call."""
        if self.offsets:
            workspace = self.empty(*self.workspace)  # must outlive the launches; then freed in stream order
            first = workspace.data_ptr()
            pointers += [first + offset for offset in self.offsets]
        if int(self.current_context()[1]) == self.context:
            return self._launch(pointers)
        with driver.using(self.ordinal):
            return self._launch(pointers)

    def _use_stream(self, stream: int) -> None:
        self.calls = [
            (p.function.configuration(p.clusters, stream), p.function.handle, p.address) for p in self.launches
        ]
        self.stream = stream

    def _launch(self, pointers: list[int]) -> bool:
        with self.lock:  # a launch copies its arguments
            if pointers != (held := self.pointers):
                for n, pointer in enumerate(pointers):
                    if pointer != held[n]:
                        if not pointer or (pointer - held[n]) % _ALIGNMENT:
                            return False
                        held[n] = pointer % _ALIGNMENT - _ALIGNMENT  # an invalid address, until all are patched
                        for patch in self.patchers[n]:
                            if (status := patch(pointer)) and status[0]:
                                return False
                        held[n] = pointer
            if (stream := self.current_stream(self.ordinal)) != self.stream:
                self._use_stream(stream)
            for config, function, arguments in self.calls:
                if status := self.launch(config, function, arguments, 0)[0]:
                    raise DeviceError(f"cuLaunchKernelEx failed with {status.name}.")
        return True


class FastPath:
    """One kernel's cache of checked calls. Threads and streams can share it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._layouts: dict[Key, _Layout] = {}
        self._resizers: dict[object, Resizer] = {}
        self._last: _Layout | None = None
        self._strided: object = None
        self._types: tuple[type, ...] = ()
        self._forward_ad: Any = None
        self._dispatch_modes: Callable[[], int] = int

    def call(self, arrays: Sequence[Any], inputs: int, scalars: dict[str, Any]) -> tuple[Any, Key | None]:
        """The results, or None if the call needs the slow path; and the key under which to `remember` it.

        The key holds everything that the checks read except addresses. Only plain PyTorch tensors have one.
        """
        if not self._types:
            if not (torch := sys.modules.get("torch")):
                return None, None
            self._forward_ad, self._dispatch_modes = torch.autograd.forward_ad, torch._C._len_torch_dispatch_stack
            self._strided, self._types = torch.strided, (torch.Tensor, torch.nn.Parameter)
        for array in arrays:
            if type(array) not in self._types or array.layout is not self._strided or array.is_nested:
                return None, None
        if self._dispatch_modes() or self._forward_ad._current_level >= 0:
            return None, None
        last, text = self._last, repr(scalars) if scalars else ""
        if (
            last
            and last.inputs == inputs
            and last.given == len(arrays)
            and last.scalars == text
            and last.matches(*arrays)
        ):
            return last.run(arrays), last.key
        if observer():
            return None, None
        key = _key(arrays, inputs, text)
        if (layout := self._layouts.get(key) or self._resized(key)) is None:
            return None, key if inputs else None
        if layout is last:
            layout.missed(arrays)
        self._last = layout
        return layout.run(arrays), key

    def remember(self, key: Key, call: Checked, named: Collection[str]) -> None:
        if len(self._resizers) >= _MOST_LAYOUTS:
            self._resizers = {}
        self._resizers.setdefault(_kind(key), Resizer(self._plan, named)).remember(call)
        self._last = self._add(key, call)

    def launcher(self, called: Sequence[Any], inputs: Sequence[Any], result: Any) -> Callable[..., Any] | None:
        """A launcher for other tensors with the layout of `inputs`. It returns None for tensors that do not match.

        A wrapper can use it to skip its own checks and reshaping. `called` are the tensors that the kernel got, with
        the one output if that was given. The wrapper's `inputs` and `result` must be views of those and of the output,
        and the result a new, dense array in some order of its dimensions. Gradients must be disabled.
        """
        count, types, strided = len(inputs), self._types, self._strided
        dispatch_modes, forward_ad = self._dispatch_modes, self._forward_ad
        layout = self._layouts.get(_key(called, count, ""))
        if (
            layout is None
            or layout.updates
            or any(a.data_ptr() != b.data_ptr() for a, b in zip(called, inputs, strict=False))
        ):
            return None
        matches, allocation = _matcher(layout.torch, inputs), (tuple(result.shape), result.stride(), result.dtype)

        def launch(*arrays: Any) -> Any:
            for array in arrays:
                if type(array) not in types or array.layout is not strided or array.is_nested:
                    return None
            if len(arrays) != count or dispatch_modes() or forward_ad._current_level >= 0 or not matches(*arrays):
                return None
            output = layout.empty(*allocation)
            return output if layout.start([array.data_ptr() for array in (*arrays, output)]) else None

        return launch

    def _resized(self, key: Key) -> _Layout | None:
        if (resizer := self._resizers.get(_kind(key))) is None:
            return None
        call = resizer.resized(key[2::_FIELDS], key[3::_FIELDS])
        return self._add(key, call) if call else None

    def _add(self, key: Key, call: Checked) -> _Layout:
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts = {}
        self._layouts[key] = layout = _Layout(key, self._plan, call)
        return layout


def _key(arrays: Sequence[Any], inputs: int, scalars: str) -> Key:
    parts: list[object] = [inputs, scalars]
    for array in arrays:
        parts += array.shape, array.stride(), array.dtype, array.get_device(), array.is_neg(), array.requires_grad
    return tuple(parts)


def _kind(key: Key) -> object:
    """`key` with ranks in place of shapes and strides, and without `requires_grad`."""
    return key[:2], tuple(map(len, key[2::_FIELDS])), key[4::_FIELDS], key[5::_FIELDS], key[6::_FIELDS]
