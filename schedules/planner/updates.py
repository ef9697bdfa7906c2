"""Let each output that updates an input store only what changes, where that is less than all of it."""

import math
from contextlib import suppress

from tilesched.errors import ScheduleError
from tilesched.schedule.schedule import Schedule


def store_only_changes(s: Schedule) -> None:
    """The stages stay unscheduled, so that the partition can fuse them with what computes the new values."""
    for name, _ in s.program.signature.updates:
        with suppress(ScheduleError):  # it may change every element, or is scheduled already
            (trial := s.copy()).store_changes(name)
            changed = math.prod(extent.low for extent in trial.program.extents(name))
            if changed <= math.prod(extent.high for extent in s.program.by_name[name].shape):
                s.restore(trial)
