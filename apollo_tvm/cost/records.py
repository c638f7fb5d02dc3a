"""Tuning logs: JSON Lines of measurements, and of verdicts on what to use. See docs/tuning.md."""

from __future__ import annotations

import codecs
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeAlias

from apollo_tvm.errors import InputError

FORMAT_VERSION = 1
FEATURE_SET = 2  # logs store features, so a change to their meaning needs a new number
# `cat` puts a log's first record, or its byte order mark, straight after the end of a killed log.
_PIECES = re.compile(rb'(?=\xef\xbb\xbf|\{"version":)')
_CUT_OFF = re.compile(rb'\{"version":.*(?<!\})|(\{("(v|ve|ver|vers|versi|versio|version"?)?)?)+')
LogPaths: TypeAlias = "str | os.PathLike[str] | Sequence[str | os.PathLike[str]]"


@dataclass(frozen=True)
class Record:
    kernel: str
    """A hash of its stages' MDHs."""
    hardware: str
    choice: str
    """Its tile loops, each with its tile and parameters."""
    time: float
    rates: list[float] = field(default_factory=list, kw_only=True)
    """The machine's, as measured for planning. Planning with the same gives the same kernels."""


@dataclass(frozen=True)
class Measured(Record):
    source: str
    """The model in which the kernel was met."""
    seconds: float | None
    baseline: str
    baseline_seconds: float | None
    """Of the choice `baseline`, timed in turns with this one."""
    prior_seconds: list[float]
    features: list[list[float]]
    """Like `prior_seconds`, one entry for each tile loop."""
    feature_set: int
    failure: str | None


@dataclass(frozen=True)
class Verdict(Record):
    """Use `choice` for this kernel. The latest one counts, so logs can be joined in any order."""

    seconds: float
    default_seconds: float


_KINDS: dict[str, type[Record]] = {"measured": Measured, "verdict": Verdict}
_CHECKS = {
    "str": lambda value: isinstance(value, str),
    "int": lambda value: type(value) is int,
    "float": lambda value: type(value) in (int, float) and math.isfinite(value),
    "None": lambda value: value is None,
}


@dataclass(frozen=True)
class Tuning:
    """For each kernel and hardware in some logs, the choice to use; None if there is no verdict yet."""

    choices: Mapping[str, Mapping[str, str | None]]
    rates: Mapping[str, Sequence[float]]
    """For each hardware, those of its latest record."""


def read_tuning(paths: LogPaths | None) -> Tuning | None:
    if paths is None:
        return None
    choices: dict[str, dict[str, str | None]] = {}
    rates = {}
    for record in sorted(read_logs(paths), key=lambda record: (record.time, record.choice)):
        known = choices.setdefault(record.kernel, {})
        known[record.hardware] = record.choice if isinstance(record, Verdict) else known.get(record.hardware)
        rates[record.hardware] = record.rates
    return Tuning(choices, rates)


def read_logs(paths: LogPaths) -> list[Record]:
    named = [Path(paths)] if isinstance(paths, str | os.PathLike) else map(Path, paths)
    files = (file for path in named for file in (sorted(path.glob("*.jsonl")) if path.is_dir() else [path]))
    return [record for file in files for record in _read(file)]


def append(path: Path, records: Iterable[Record]) -> None:
    """One write, so that a kill costs at most the last line, and several writers do not mix."""
    kinds = {kind: name for name, kind in _KINDS.items()}
    lines = ({"version": FORMAT_VERSION, "kind": kinds[type(each)], **asdict(each)} for each in records)
    with path.open("ab", buffering=0) as file:
        file.write("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode())


def prepare_for_appending(path: Path) -> None:
    """Create the log, or end its last line; a record that a kill cut off is dropped."""
    with path.open("a+b") as file:
        file.seek(0)
        pieces = _PIECES.split(file.read().rpartition(b"\n")[2])
        while pieces and _is_cut_off(pieces[-1]):
            file.truncate(file.seek(-len(pieces.pop()), os.SEEK_END))
        file.write(b"\n" * any(pieces))


def _read(path: Path) -> Iterator[Record]:
    try:
        lines = path.read_bytes().split(b"\n")
    except OSError as error:
        raise InputError(f"cannot read the tuning log {path}: {error.strerror}") from error
    for number, line in enumerate(lines, 1):
        *joined, last = _PIECES.split(line)
        pieces = [piece for piece in joined if not _is_cut_off(piece)]
        pieces += [] if number == len(lines) and _is_cut_off(last) else [last]
        try:
            yield from (_record(json.loads(text)) for p in pieces if (text := p.decode("utf-8-sig").strip()))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}: not a line of JSON ({error.msg})") from error
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from error


def _is_cut_off(piece: bytes) -> bool:
    return bool(_CUT_OFF.fullmatch(piece.removeprefix(codecs.BOM_UTF8).strip()))


def _record(data: Any) -> Record:
    if not isinstance(data, dict) or "version" not in data:
        raise ValueError("not a record of a tuning log")
    if data["version"] != FORMAT_VERSION:
        raise ValueError(f"this record has format version {data['version']!r}; we read {FORMAT_VERSION}")
    if (kind := _KINDS.get(str(data.get("kind")))) is None:
        raise ValueError(f"unknown kind of record {data.get('kind')!r}")
    data = {"rates": [], **data}
    for each in fields(kind):
        if each.name not in data or not _has_type(data[each.name], str(each.type)):
            raise ValueError(f"the field {each.name!r} is missing, or is not of type {each.type}")
    if min(data["rates"], default=1) <= 0:
        raise ValueError("the field 'rates' holds a number that is not positive")
    return kind(**{each.name: data[each.name] for each in fields(kind)})


def _has_type(value: Any, name: str) -> bool:
    if name.startswith("list["):
        return isinstance(value, list) and all(_has_type(item, name[5:-1]) for item in value)
    return any(_CHECKS[option](value) for option in name.split(" | "))
