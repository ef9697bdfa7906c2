from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("torch") else ["*.py"]


@pytest.fixture(autouse=True)
def fresh(fresh_torch):
    """Dynamo would otherwise take a size that differs from an earlier test's for a dynamic one."""
