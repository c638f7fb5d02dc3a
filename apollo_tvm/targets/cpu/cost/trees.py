"""xgboost's trees, read from its JSON. Importing xgboost itself would take longer than a small compile."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from apollo_tvm.cost.records import FEATURE_SET
from apollo_tvm.errors import InputError
from apollo_tvm.targets.cpu.cost.features import NAMES

SHIPPED = Path(__file__).with_name("model.json")
FORMAT_VERSION = 1
ATTRIBUTES = {"version": str(FORMAT_VERSION), "feature_set": str(FEATURE_SET)}
_REMEMBERED = 1 << 15
_TRAIN = "scripts/train_cost_model.py makes one from tuning logs"


class Correction:
    """The trees give the logarithm of a factor for the roofline's time."""

    def __init__(self, content: bytes) -> None:
        """The nodes of all trees lie in one row. A leaf leads to itself, and its threshold is its value."""
        self.content, learner = content, json.loads(content)["learner"]
        self._attributes = ATTRIBUTES | learner["attributes"]  # earlier releases wrote none
        self._features = int(learner["learner_model_param"]["num_feature"])
        self._base = float(np.sum(json.loads(learner["learner_model_param"]["base_score"])))
        trees = learner["gradient_booster"]["model"]["trees"]
        left, right, self._asked, thresholds = (
            np.concatenate([tree[column] for tree in trees])
            for column in ("left_children", "right_children", "split_indices", "split_conditions")
        )
        counts = [len(tree["left_children"]) for tree in trees]
        self._roots, self._thresholds = np.cumsum([0, *counts[:-1]]), thresholds.astype(np.float32)
        own, children = np.arange(len(left)), np.stack([left, right]) + np.repeat(self._roots, counts)
        self._next = np.where(left < 0, own, children).T.ravel()
        if not np.all((left < 0) | ((own < children) & (children < len(own)))):
            raise ValueError("a node's children must follow it")
        if not np.all((self._asked >= 0) & (self._asked < self._features)):
            raise ValueError("a node asks for a feature that there is not")
        self._depth, level = 0, self._roots
        while len(level := level[left[level] >= 0]):
            self._depth, level = self._depth + 1, np.unique(children[:, level])
        self._known: dict[tuple[float, ...], float] = {}

    @staticmethod
    def read(path: Path) -> Correction:
        try:
            trees = Correction(path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read the cost model {path}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is no cost model; {_TRAIN}") from error
        if (version := trees._attributes["version"]) != str(FORMAT_VERSION):
            raise InputError(f"{path} has format version {version}; we read {FORMAT_VERSION}")
        if trees._features != len(NAMES) or trees._attributes["feature_set"] != str(FEATURE_SET):
            raise InputError(f"{path} was trained on other features than this release has; {_TRAIN}")
        return trees

    def factors(self, rows: Sequence[tuple[float, ...]]) -> list[float]:
        known = self._known = self._known if len(self._known) < _REMEMBERED else {}
        if new := [row for row in dict.fromkeys(rows) if row not in known]:
            known |= zip(new, np.exp(self._sums(np.array(new, np.float32))).tolist(), strict=True)
        return [known[row] for row in rows]

    def _sums(self, rows: np.ndarray) -> np.ndarray:
        """Every row walks down every tree at once."""
        nodes, starts = np.tile(self._roots, (len(rows), 1)), np.arange(len(rows))[:, None] * rows.shape[1]
        for _ in range(self._depth):
            goes_right = rows.take(starts + self._asked.take(nodes)) >= self._thresholds.take(nodes)
            nodes = self._next.take(2 * nodes + goes_right)
        return self._base + self._thresholds.take(nodes).sum(1, np.float64)  # type: ignore[no-any-return]


@cache
def shipped_correction() -> Correction:
    return Correction.read(SHIPPED)
