import os
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from tvm.relax import BlockBuilder
from tvm.te.tag import TagScope

from relay_passes import scopes
from tests.helpers import machine

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read when ONNX Runtime is imported
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
PRODUCT = ("apollo_tvm.", "relay_passes.")


@pytest.fixture(autouse=True, scope="session")
def fixed_machine():
    with machine():
        yield


@pytest.fixture(autouse=True, scope="session")
def globals_of_tvm_are_only_used_under_the_lock():
    """A race on them is too rare for a test to provoke, so every test looks for its cause."""

    def watched(method):
        def call(*arguments):
            if not scopes._lock._is_owned():
                modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
                caller = next((name for name in modules if name.startswith(("tests.", *PRODUCT))), "")
                is_a_command = caller.startswith("apollo_tvm.cli.")  # which has one thread
                assert is_a_command or not caller.startswith(PRODUCT), f"{caller} needs one_at_a_time"
            return method(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TagScope, "get_current", watched(TagScope.get_current))
        patch.setattr(BlockBuilder, "_enter_function_scope", watched(BlockBuilder._enter_function_scope))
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
