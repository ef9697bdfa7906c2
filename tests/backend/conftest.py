import pytest


@pytest.fixture(autouse=True)
def fresh(fresh_torch):
    """Dynamo would otherwise take a size that differs from an earlier test's for a dynamic one."""
