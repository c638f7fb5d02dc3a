import tempfile
from contextlib import contextmanager
from pathlib import Path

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


@contextmanager
def cache_under(folder):
    """The variable reaches subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder))
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path(folder, "torch")))
        patch.setattr("apollo_tvm.build.cache.default_folder", lambda: Path(folder, "apollo-tvm"))
        yield Path(folder, "apollo-tvm")


@pytest.fixture(autouse=True, scope="session")
def cache_of_shared_fixtures():
    with tempfile.TemporaryDirectory() as folder, cache_under(folder):
        yield


@pytest.fixture(autouse=True)
def default_cache():
    """One for each test: no key knows what a test patches in the compiler."""
    with tempfile.TemporaryDirectory() as folder, cache_under(folder) as cache:
        yield cache
