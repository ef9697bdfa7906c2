"""`export` and `load`: kernels for several targets in one file, which runs without a compiler."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tilesched.errors import BundleError
from tilesched.ir.serialize import decode, encode
from tilesched.ir.text import listing
from tilesched.runtime import container, driver
from tilesched.runtime.architecture import GPUS, TARGET_NAME, Capability, architecture, shared_limit, sparsity_version
from tilesched.runtime.container import PathLike
from tilesched.runtime.kernel import Kernel
from tilesched.runtime.plan import RECORDS, Plan

OLDEST_CUDA = (13, 0)
STANDBY = "plain"
"""The origin shown for the plain schedule, the fallback for arguments that the others cannot address."""


class UnknownKernelError(BundleError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class LoadedKernel(Kernel):
    """A kernel from a bundle. It has no `schedule`; `declaration` is its operator as JSON, if that was exported."""

    def __init__(self, plan: Plan, origin: str, declaration: dict[str, Any] | None) -> None:
        super().__init__(plan, None, origin)
        self.declaration = declaration

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedKernel, (self.plan, self.origin, self.declaration)


@dataclass(frozen=True)
class Entry:
    """A kernel's row in the bundle's index."""

    name: str
    target: str
    origin: str
    evidence: str
    signature: str
    cuda: tuple[int, int]
    """The CUDA release that compiled the kernel."""
    variants: tuple[tuple[str, str], ...]
    """For each variant, its sizes (as in "m=16") and its origin."""

    @classmethod
    def of(cls, name: str, kernel: Kernel) -> "Entry":
        plan, signature = kernel.plan, kernel.plan.signature
        found = (re.search(r"release (\d+)\.(\d+)", launch.ptx) for v in plan.variants for launch in v.launches)
        cuda = max(((int(release[1]), int(release[2])) for release in found if release), default=OLDEST_CUDA)
        variants = tuple(
            (
                " ".join(f"{extent}={size}" for extent, size in variant.sizes),
                variant.origin or (kernel.origin if variant.sizes or not n else STANDBY),
            )
            for n, variant in enumerate(plan.variants)
        )
        inputs, outputs = (", ".join(map(str, tensors)) for tensors in (signature.inputs, signature.outputs))
        return cls(name, plan.target, kernel.origin, plan.evidence, f"({inputs}) -> {outputs}", cuda, variants)

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Entry":
        name, target, origin, evidence, signature, (major, minor), variants = (row[f.name] for f in fields(cls))
        architecture(target)  # rejects an invalid target name
        described = tuple((str(sizes), str(origin)) for sizes, origin in variants)
        return cls(str(name), target, str(origin), str(evidence), str(signature), (int(major), int(minor)), described)

    def driver_for(self, device: Capability) -> tuple[int, int]:
        """The oldest usable driver. A cubin needs only its major release; PTX needs the minor one too."""
        return (self.cuda[0], 0) if architecture(self.target).loads_on(device) else self.cuda


class Bundle(Mapping[str, Kernel]):
    """Kernels by name: for each, the best for the current GPU or for `target`; with neither, the first exported."""

    def __init__(self, path: PathLike, target: str | None = None) -> None:
        self.path, self.target = path, None if target is None else _target_named(target)
        items = container.read(path)
        with container.parsing(path, "the index"):
            self._stored = {Entry.from_json(row): (row, body) for row, body in items}
        self.entries = tuple(self._stored)
        self._by_name: dict[str, list[Entry]] = {}
        for entry in self.entries:
            self._by_name.setdefault(entry.name, []).append(entry)
        self._kernels: dict[Entry, LoadedKernel] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def __getitem__(self, name: str) -> LoadedKernel:
        return self.kernel(self.choose(name))

    def __repr__(self) -> str:
        targets = listing(list(dict.fromkeys(entry.target for entry in self.entries)))
        return f"<Bundle {self.path}: {_some(list(self))} for {targets}>"

    def kernel(self, entry: Entry) -> LoadedKernel:
        """The kernel of `entry`, decoded on first use."""
        if entry not in self._kernels:
            with container.parsing(self.path, f"the kernel {entry.name!r} for {entry.target}"):
                data = container.unpack(self._stored[entry][1])
                if not isinstance(plan := decode(data["plan"], RECORDS), Plan) or plan.target != entry.target:
                    raise ValueError("it is not what the index says")
                self._kernels.setdefault(entry, LoadedKernel(plan, entry.origin, data["operator"]))
        return self._kernels[entry]

    def every_target(self, name: str) -> list[LoadedKernel]:
        return [self.kernel(entry) for entry in self._named(name)]

    def choose(self, name: str) -> Entry:
        entries = self._named(name)
        if self.target:
            exact = [entry for entry in entries if entry.target == self.target]
            return self._suited(exact or entries, architecture(self.target).capability, self.target)[0]
        if not driver.has_gpu():
            return entries[0]
        device, release = driver.current_device(), tuple(map(int, driver.version().split(".")))
        suited = self._suited(entries, device.capability, f"this GPU ({device.name})")
        for entry in suited:
            if entry.driver_for(device.capability) <= release:
                return entry
        major, minor = min(entry.driver_for(device.capability) for entry in suited)
        cubin = architecture(suited[0].target).loads_on(device.capability)
        raise BundleError(
            f"{name!r} in {self.path} needs a driver for CUDA {major}.{minor} or later, and this one is for CUDA "
            f"{driver.version()}. Update the NVIDIA driver"
            + ("." if cubin else ", or export for this GPU's own target, so that the driver need not compile PTX.")
        )

    def _named(self, name: str) -> list[Entry]:
        if name not in self._by_name:
            raise UnknownKernelError(f"{self.path} has no kernel {name!r}. It has {_some(list(self))}.")
        return self._by_name[name]

    def _suited(self, entries: list[Entry], device: Capability, words: str) -> list[Entry]:
        """The entries that run on `device` and fit its shared memory, best first."""

        def merit(entry: Entry) -> tuple[bool, int, Capability]:
            own = architecture(entry.target)
            return own.loads_on(device), ("", "f", "a").index(own.suffix), own.capability

        def runs(entry: Entry) -> bool:
            own = architecture(entry.target)
            alike = sparsity_version(own.capability) == sparsity_version(device)  # avoids decoding the kernel
            return own.runs_on(device) and (alike or self.kernel(entry).plan.runs_on(device))

        limit, running = shared_limit(device), list(filter(runs, entries))
        needs = {  # the index lacks this figure, so kernels built for more shared memory are decoded
            entry: self.kernel(entry).plan.shared_bytes
            for entry in running
            if shared_limit(architecture(entry.target).capability) > limit
        }
        if suited := [entry for entry in running if needs.get(entry, 0) <= limit]:
            return sorted(suited, key=merit, reverse=True)
        own = [target for target in GPUS if architecture(target).capability == device]
        excess = "".join(
            f" The kernel for {entry.target} needs {size:,} bytes of shared memory, and a block there has {limit:,}."
            for entry, size in needs.items()
        )
        raise BundleError(
            f"{self.path} has {entries[0].name!r} for {listing([entry.target for entry in entries])}, but not for "
            f"{words}, of compute capability {device[0]}.{device[1]}.{excess} Export it again, adding "
            f"{own[0] if own else 'a target that runs there'} to --target."
        )


def _some(names: list[str], most: int = 8) -> str:
    rest = [f"{len(names) - most:,} more"] if len(names) > most else []
    return listing([*map(repr, names[:most]), *rest])


def _target_named(target: object) -> str:
    name = "".join(str(target).lower().split())
    name = next((own for own, gpus in GPUS.items() if name in gpus), name)
    if not TARGET_NAME.fullmatch(name):
        raise BundleError(f"{target!r} is no target. Name one as in 'sm_90a' or 'h100'.")
    return name


def load(path: PathLike, target: str | None = None) -> Bundle:
    """Read a bundle and verify its checksums. The driver is not queried until a kernel is looked up."""
    return Bundle(path, target)


def export(kernels: Mapping[str, Kernel | Sequence[Kernel]], path: PathLike) -> None:
    """Write a bundle: for each name a kernel, or a list with one for each target. A `Bundle` keeps all its targets."""
    if isinstance(kernels, Bundle):
        return container.write(path, list(kernels._stored.values()))
    if not isinstance(kernels, Mapping) or not kernels:
        raise BundleError(f"export takes kernels by name, as in {{'proj': kernel}}, not {kernels!r:.80}.")
    groups = {name: _group(name, given) for name, given in kernels.items()}
    container.write(path, [_packed(name, kernel) for name, group in groups.items() for kernel in group])


def _group(name: object, given: object) -> list[Kernel]:
    if not isinstance(name, str) or not name:
        raise BundleError(f"A kernel's name must be text, not {name!r}.")
    group: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not group or not all(isinstance(kernel, Kernel) for kernel in group):
        raise BundleError(
            f"{name!r} must be a Kernel or a list of them, not {given!r:.80}. Of a tuning result, give its .kernel."
        )
    targets = [kernel.plan.target for kernel in group]
    if repeated := [target for target in targets if targets.count(target) > 1]:
        raise BundleError(f"{name!r} has several kernels for {repeated[0]}. Give them different names.")
    if len({_interface(kernel.plan) for kernel in group}) > 1:
        raise BundleError(f"The kernels of {name!r} take or return different tensors. Give them different names.")
    return group


def _interface(plan: Plan) -> object:
    sides = plan.signature.inputs, plan.signature.outputs
    tensors = (tuple((t.dtype, *(extent.high for extent in t.shape)) for t in side) for side in sides)
    return *tensors, tuple(plan.signature.updated.items())


def _packed(name: str, kernel: Kernel) -> tuple[dict[str, Any], bytes]:
    declaration = kernel.declaration if isinstance(kernel, LoadedKernel) else None
    if kernel.schedule is not None:
        declaration = kernel.schedule.operator.to_json()
    return vars(Entry.of(name, kernel)), container.pack(name, {"plan": encode(kernel.plan), "operator": declaration})
