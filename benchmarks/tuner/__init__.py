"""How well and how fast the tuner chooses, and the workloads that its cost model learns from and is judged on.

`workloads.csv` has three suites. The model learns from `training`. Sweeps of `validation` have informed its settings.
Sweeps of `held-out` must inform nothing: once they have, move them to `validation` and add fresh workloads.
"""

from pathlib import Path

WORKLOADS, SWEEPS = Path(__file__).with_name("workloads.csv"), Path(__file__).with_name("sweeps.csv.gz")
