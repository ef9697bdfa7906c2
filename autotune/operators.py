"""Operators and rules by name: the library's, or `file.py:function`, with options given as text."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from tilesched.errors import ArgumentError, TileschedError
from tilesched.frontend.operator import Operator
from tilesched.ir.text import listing
from tilesched.schedules import OPERATORS


def parse_value(text: str) -> Any:
    if text.lower() in ("true", "false", "none"):
        return {"true": True, "false": False, "none": None}[text.lower()]
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return text


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """`--name value`, `--name=value`, and `--name` alone for True."""
    options: dict[str, Any] = {}
    name = None
    for word in words:
        if word.startswith("--"):
            name, assigned, text = word[2:].partition("=")
            name = name.replace("-", "_")
            options[name], name = (parse_value(text), None) if assigned else (True, name)
        elif name is None:
            raise ArgumentError(f"Unexpected argument {word!r}. An operator's options look like --m 4096.")
        else:
            options[name], name = parse_value(word), None
    return options


def parse_sizes(entries: Sequence[str]) -> dict[str, list[Any]]:
    """`name=value,value` each. A name that comes again gains values."""
    sizes: dict[str, list[Any]] = {}
    for entry in entries:
        name, _, text = entry.partition("=")
        values = [parse_value(word.strip()) for word in text.split(",") if word.strip()]
        if not name.strip() or not values or not all(isinstance(value, int | float) for value in values):
            raise ArgumentError(
                f"--size takes one name and its numbers, as in m=16,4096, not {entry!r}. Repeat it for another name."
            )
        sizes.setdefault(name.strip(), []).extend(values)
    return sizes


@contextmanager
def _users_code(file: str, reference: str) -> Iterator[None]:
    """Lets code from `file` import its neighbours, and reports what it raises with the line of `file` at fault."""
    sys.path.insert(0, folder := str(Path(file).resolve().parent))
    try:
        yield
    except TileschedError:  # a rule's refusals steer the search
        raise
    except (Exception, SystemExit) as error:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
        where = f"{file}, line {lines[-1]}" if lines else reference
        raise ArgumentError(f"{where}: {type(error).__name__}: {' '.join(str(error).split())}".rstrip(": ")) from error
    finally:
        if folder in sys.path:
            sys.path.remove(folder)


def load_object(reference: str) -> Any:
    """Runs the file of `file.py:name`, as Python would run a script, but not as `__main__`."""
    file, _, name = reference.rpartition(":")
    if not file or not Path(file).is_file():
        raise ArgumentError(f"{reference!r} names no Python file and function; write it as my_ops.py:my_function.")
    with _users_code(file, reference):
        namespace = runpy.run_path(file, run_name=Path(file).stem + "_file")
    if name not in namespace:
        raise ArgumentError(f"{file} defines no {name!r}.")
    if not callable(found := namespace[name]):
        return found

    @wraps(found, updated=())
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        with _users_code(file, reference):
            return found(*arguments, **keywords)

    return guarded


def make_operator(reference: str, options: Mapping[str, Any]) -> Operator:
    """A user's function may return an `Operator`, or its inputs and outputs."""
    if ":" not in reference and reference.lower() not in OPERATORS:
        raise ArgumentError(
            f"There is no operator {reference!r}. Use {listing(list(OPERATORS))}, or my_ops.py:my_function."
        )
    declare = load_object(reference) if ":" in reference else OPERATORS[reference.lower()]
    made = declare
    if callable(declare):
        try:
            (signature := inspect.signature(declare)).bind(**options)
        except TypeError as error:
            raise ArgumentError(
                f"{reference}: {error}. Its options are: {', '.join(signature.parameters) or 'none'}."
            ) from None
        made = declare(**options)
    elif options:
        raise ArgumentError(f"{reference} is no function, so it takes no options.")
    if isinstance(made, tuple | list) and len(made) == 2:
        made = Operator(made[0], made[1], reference.rpartition(":")[2])
    if not isinstance(made, Operator):
        raise TileschedError(f"{reference} must give an Operator, or (inputs, outputs); it gave {type(made).__name__}.")
    return made
