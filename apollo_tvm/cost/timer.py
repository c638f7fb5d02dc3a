"""The one timer: for the machine's rates, races, tuning, and the choice of PyTorch's library.

Rivals take turns, so that a machine whose speed changes slows all of them alike.
"""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

MODEL_TURN_SECONDS, LEAST_ROUNDS = 0.02, 5
Call = Callable[[], object]
Turn = Callable[[], float]
"""Runs something for a moment, and returns the seconds of one call."""


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def call_each(launches: Iterable[tuple[Callable[..., object], Sequence[object]]]) -> None:
    for function, arguments in launches:
        function(*arguments)


def turn(calls: Iterable[Call], seconds: float) -> float:
    """The median time of as many of the `calls` as fill `seconds`, and of at least one.

    The work of fetching the next call, such as picking its arguments, is not timed.
    """
    times, spent = [], 0.0
    for call in calls:
        times.append(seconds_of(call))
        if (spent := spent + times[-1]) >= seconds:
            break
    return statistics.median(times)


def repeating(call: Call, seconds: float = 0) -> Turn:
    return lambda: turn(itertools.repeat(call), seconds)


def in_turns(turns: Sequence[Turn], rounds: int, seconds: float = 0) -> np.ndarray:
    """Times by round and rival, for at least `rounds` rounds and at least `seconds`."""
    times, deadline = list[list[float]](), time.perf_counter() + seconds
    while len(times) < rounds or time.perf_counter() < deadline:
        times.append([each() for each in turns])
    return np.array(times)


def side_by_side(calls: Sequence[Call], seconds: float) -> list[float]:
    """The median time of each call, from about `seconds` of turns that are long enough for whole models."""
    times = in_turns([repeating(call, MODEL_TURN_SECONDS) for call in calls], LEAST_ROUNDS, seconds)
    return list(map(float, np.median(times, 0)))
