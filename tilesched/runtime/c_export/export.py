"""`export_c`: write kernels as a C source and header, which need only the CUDA driver."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tilesched.errors import BundleError
from tilesched.runtime.atomic import write_atomically
from tilesched.runtime.bundle import Bundle, Entry, export
from tilesched.runtime.c_export.sources import MARK, sources
from tilesched.runtime.c_export.syntax import stems
from tilesched.runtime.c_export.tables import Compiled
from tilesched.runtime.container import PathLike
from tilesched.runtime.kernel import Kernel

SUFFIXES = (".c", ".cc", ".cpp")


def export_c(
    kernels: Mapping[str, Kernel | Sequence[Kernel]] | PathLike,
    path: PathLike,
    *,
    prefix: str | None = None,
    targets: Sequence[str] = (),
) -> tuple[Entry, ...]:
    """Write the source `path`, such as model.c, and model.h beside it. Returns the entries of the kernels in them.

    `kernels` is what `export` takes, or the path of a bundle. The C names start with `prefix`, by default the file's
    stem. With `targets`, only the kernels that a look-up would choose for those are kept.
    """
    source, header, prefix = destination(path, prefix)
    with _as_bundle(kernels) as bundle:
        views = [Bundle(bundle.path, target) for target in ([targets] if isinstance(targets, str) else targets)]
        chosen = {view.choose(name) for view in views for name in view}
    entries = tuple(entry for entry in bundle.entries if entry in chosen or not views)
    compiled: dict[str, list[Compiled]] = {}
    for entry in entries:
        compiled.setdefault(entry.name, []).append((bundle.kernel(entry).plan, entry.cuda))
    for file, text in zip((header, source), sources(compiled, prefix, header.name), strict=True):
        with _writing(file) as real:
            write_atomically(real, text.encode())
    return entries


def destination(path: PathLike, prefix: str | None) -> tuple[Path, Path, str]:
    """The source, the header and the prefix. Only an earlier export or an empty file may be replaced."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path) or Path(path).suffix not in SUFFIXES:
        raise BundleError(f"Name the C source as in model.c, model.cc or model.cpp, not {str(path)!r:.80}.")
    source = Path(os.path.expanduser(path))
    if not re.fullmatch(r"[\w.,+=@() -]+", source.name):
        raise BundleError(f"The header of {source.name!r} could not be named in an #include. Choose a plainer name.")
    if prefix is None:
        (prefix,) = stems([source.stem])
        prefix = prefix if prefix[0].isalpha() else f"ts_{prefix}"
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", prefix):
        raise BundleError(f"The prefix must be a C name such as my_model, with no _ at its ends, not {prefix!r:.80}.")
    for file in (source, header := source.with_suffix(".h")):
        with _writing(file) as real:
            if not real.parent.is_dir():
                raise BundleError(f"{file} cannot be written: there is no folder {real.parent}.")
            if real.exists() and not _is_replaceable(real):
                raise BundleError(f"{file} exists and is not from an export. Choose another name, or delete it first.")
    return source, header, prefix


def _is_replaceable(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(len(MARK)) in (MARK.encode(), b"")


@contextmanager
def _writing(file: Path) -> Iterator[Path]:
    try:
        yield Path(os.path.realpath(file))
    except OSError as error:
        raise BundleError(f"{file} cannot be written: {error.strerror or error}.") from None


@contextmanager
def _as_bundle(kernels: Mapping[str, Kernel | Sequence[Kernel]] | PathLike) -> Iterator[Bundle]:
    """Kernels in memory go through a temporary bundle, and so are checked and chosen as a bundle's are."""
    if isinstance(kernels, str | os.PathLike):
        yield Bundle(kernels)
        return
    with TemporaryDirectory() as folder:
        export(kernels, path := Path(folder, "kernels.tsk"))
        yield Bundle(path)
