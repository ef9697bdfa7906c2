"""How well and how fast the tuner chooses, and the workloads that its cost model learns from and is judged on.

`workloads.csv` has two suites. The model learns from `training`, and its settings are cross-validated there. Sweeps of
`held-out` must inform nothing: once they have, move those workloads to `training` and add fresh ones.
"""

from pathlib import Path

WORKLOADS, SWEEPS = Path(__file__).with_name("workloads.csv"), Path(__file__).with_name("sweeps.csv.gz")
