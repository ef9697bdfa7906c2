"""Workload lists: a table with a name, an operator and its parameters in each row."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilesched.autotune.files import PathLike, read_lines
from tilesched.autotune.operators import make_operator, parse_value
from tilesched.errors import LogError
from tilesched.frontend.operator import Operator

_SEPARATORS = ",;\t|"


@dataclass(frozen=True)
class Workload:
    suite: str
    name: str
    operator: str
    parameters: dict[str, Any]

    def declare(self) -> Operator:
        return make_operator(self.operator, self.parameters)


def read_workloads(path: PathLike) -> list[Workload]:
    """The header names the columns `operator` and `parameters`, and may name `name` and `suite`."""
    lines = [line.replace("\0", "") for line in read_lines(path, "workload list")]
    for start, line in enumerate(lines):
        for separator in _SEPARATORS:
            header = [
                cell.strip().lower()
                for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            ]
            if {"operator", "parameters"} <= set(header):
                return [
                    _workload(where, header, cells)
                    for where, cells in _rows(path, lines, start + 1, separator)
                    if any(cells) and not cells[0].startswith("#") and [cell.lower() for cell in cells] != header
                ]
    raise LogError(f"{path} has no header row with the columns 'operator' and 'parameters'.")


def _rows(path: PathLike, lines: list[str], start: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    """Where each row starts, and its cells, which may span lines."""
    texts = ("\n" if line.startswith("#") else line.rstrip(" ") + "\n" for line in lines[start:])
    # Strict, or a quote left open would swallow the rows below it.
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {start + reader.line_num + 1}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            raise LogError(f"{where}: {error}. Check the row's quotes.") from None
        yield where, [cell.strip() for cell in cells]


def _workload(where: str, header: list[str], cells: list[str]) -> Workload:
    row = dict(zip(header, cells, strict=False))
    if any(cells[len(header) :]) or not row.get("operator") or "parameters" not in row:
        raise LogError(f"{where}: expected the columns {', '.join(header)}. Quote a cell that contains the separator.")
    parameters = {}
    for word in re.sub(r"\s*=\s*", "=", row["parameters"]).split():
        name, assigned, text = word.partition("=")
        if name.lower() in parameters:
            raise LogError(f"{where}: {name} is given twice.")
        parameters[name.lower()] = parse_value(text) if assigned else True
    return Workload(row.get("suite", "").lower(), row.get("name") or row["operator"], row["operator"], parameters)
