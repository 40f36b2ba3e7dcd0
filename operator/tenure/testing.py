"""For users' tests. Put `pytest_plugins = ["tenure.testing"]` in conftest.py, or import the fixture there."""

from collections.abc import Iterator

import pytest

from tenure.common.extras import advice

try:
    from tenure.local import LocalGroup
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(advice("tenure.testing", "local", error), name=error.name) from None

__all__ = ["LocalGroup", "tenure_group"]


@pytest.fixture
def tenure_group(request: pytest.FixtureRequest) -> Iterator[LocalGroup]:
    """Three members with a lease of one second, one of which leads. An indirect parameter gives other arguments."""
    arguments = {"lease": 1.0, **getattr(request, "param", {})}
    with LocalGroup(**arguments) as group:
        yield group
