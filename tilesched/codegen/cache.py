"""The on-disk cache of compiled variants and plans. Entries are written atomically."""

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tilesched.errors import TileschedWarning
from tilesched.ir.serialize import decode, encode
from tilesched.runtime.atomic import DRAFTS, write_atomically
from tilesched.runtime.plan import RECORDS, Plan, Variant

Entry = TypeVar("Entry", Variant, Plan)
LARGEST_CACHE = 2**31
"""The cache's size limit in bytes. Beyond it, the least recently used entries are deleted."""
_ENTRY = "[0-9a-f]" * 32 + ".json"


def directory() -> Path:
    if chosen := os.environ.get("TILESCHED_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilesched"


@cache
def compiler_digest() -> str:
    """A digest of the compiler's own source, so that no entry outlives the code that made it."""
    digest, root = hashlib.sha256(), Path(__file__).parent.parent
    for path in sorted(root.rglob("*.py")):
        if path.relative_to(root).parts[0] not in ("autotune", "schedules"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _path(key: object) -> Path:
    return directory() / f"{hashlib.sha256(json.dumps([compiler_digest(), key]).encode()).hexdigest()[:32]}.json"


def lookup(key: object) -> Any:
    """The entry for the JSON value `key`, or None if it is missing or damaged."""
    path = _path(key)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        checksum, _, text = path.read_bytes().partition(b"\n")
        if checksum.decode() == hashlib.sha256(text).hexdigest():
            entry = decode(json.loads(text), RECORDS)
            with contextlib.suppress(OSError):  # a read-only cache still serves
                os.utime(path)
            return entry
    return None


def cached(key: object, make: Callable[[], Entry]) -> Entry:
    """The entry for the JSON value `key`, which is made if need be."""
    entry: Entry | None = lookup(key)
    if entry is not None:
        return entry
    path, entry = _path(key), make()
    text = json.dumps(encode(entry)).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(text).hexdigest().encode() + b"\n" + text)
    except OSError as error:
        warnings.warn(
            f"The compile cache is not writable ({error}). Set TILESCHED_CACHE_DIR.", TileschedWarning, stacklevel=4
        )
    if path.name.startswith("0"):  # one new entry in 16, since a large folder is slow to list
        _evict(path.parent)
    return entry


def _evict(folder: Path) -> None:
    with contextlib.suppress(OSError):  # another process is evicting too, or the entries are another user's
        size, entries = 0, {path: path.stat() for path in (*folder.glob(_ENTRY), *folder.glob(DRAFTS))}
        for path in sorted(entries, key=lambda path: entries[path].st_mtime, reverse=True):
            size += entries[path].st_size
            if size > LARGEST_CACHE:
                path.unlink()
