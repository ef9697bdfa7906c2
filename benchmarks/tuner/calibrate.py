"""Fit the analytic estimate's constants to the shipped measurements, and print them. Needs no GPU."""

from dataclasses import asdict, astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from tilesched.arch.target import find_target
from tilesched.autotune.cost_model.analytic import FITTED, Constants, analyse, stacked
from tilesched.autotune.cost_model.dataset import shipped
from tilesched.autotune.cost_model.loss import Errors

_STIFFNESS = 0.25  # holds a constant that the measurements say little about near its present value
_OUTLIER = 0.04


def fitted(target: str = "sm_90a") -> Constants:
    rows, start = shipped(target), np.array(astuple(FITTED))
    errors, launches = Errors(rows), stacked([row.profile for row in rows if row.profile])

    def residuals(changes: NDArray[Any]) -> NDArray[Any]:
        found = errors.of(analyse(launches, find_target(target).device, Constants(*start * np.exp(changes)))[0])
        return np.concatenate([found * np.sqrt(errors.weights / np.hypot(1, found / _OUTLIER)), _STIFFNESS * changes])

    return Constants(*start * np.exp(least_squares(residuals, np.zeros(len(start))).x))


if __name__ == "__main__":
    for name, value in asdict(fitted()).items():
        print(f"{name}: float = {value:.3g}")
