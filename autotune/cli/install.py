"""Telling a full install from a serving one."""

from importlib.util import find_spec

from tilesched.errors import TileschedError


def require_full_install() -> None:
    if not all(map(find_spec, ("rich", "filelock"))):
        raise TileschedError(
            "This install has only the commands inspect, verify and doctor, and export from a bundle to C. "
            "For the others, install tilesched with its dependencies."
        )
