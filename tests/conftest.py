import pytest
from hypothesis import HealthCheck, settings

from tests.helpers import machine

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def fixed_machine():
    with machine():
        yield
