"""Finds, reads and validates the statistics files that ranks write."""

import contextlib
import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenferry._core import MAX_RANKS

# Excludes hidden files, such as the ._NAME metadata of macOS and the .#NAME locks of Emacs.
RANK_FILE_PATTERN = re.compile(r"[^.].*\.rank\d+(\.trace)?\.json")
_FORMAT = "tokenferry-statistics"
_VERSION = 1
_MAX_SECONDS = 2**37  # datetime supports years up to 9999
_PER_PEER_FIELDS = ("waits", "waited_ns", "longest_wait_ns", "sent_bytes", "returned_bytes")

NumericArray = NDArray[Any]


class ReportError(Exception):
    """An invalid or inaccessible file. The message gives its path and the cause."""


@dataclass(frozen=True)
class ExchangeShape:
    """The parameters that are equal on all ranks of an exchange."""

    size: int
    num_experts: int
    hidden: int
    topk: int
    dtype: str


@dataclass(frozen=True)
class RankFile:
    path: Path
    id: str
    rank: int
    shape: ExchangeShape
    host: str
    pid: int | None  # None if the file has none
    device: str
    started: float
    seconds: float
    rounds: int
    per_peer: dict[str, NumericArray]
    placement: NumericArray
    rows_per_expert: NumericArray
    masked: list[int]


@contextlib.contextmanager
def wrap_file_errors(path: Path) -> Iterator[None]:
    """Converts errors in reading, parsing or writing `path` to ReportError."""
    try:
        yield
    except OSError as error:
        raise ReportError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ReportError(f"{path}: is not text in UTF-8, UTF-16 or UTF-32 (byte {error.start})") from error
    except json.JSONDecodeError as error:
        raise ReportError(f"{path}: is truncated, corrupt or not JSON ({error})") from error
    except RecursionError as error:
        raise ReportError(f"{path}: is nested too deeply to be a tokenferry file") from error
    except ValueError as error:
        raise ReportError(f"{path}: {error}") from error


def find_rank_files(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Returns (statistics files, trace files). Directories are filtered by RANK_FILE_PATTERN."""
    found: dict[Path, Path] = {}
    for path in paths:
        with wrap_file_errors(path):
            candidates = [path]
            if path.is_dir():
                candidates = sorted(file for file in path.iterdir() if RANK_FILE_PATTERN.fullmatch(file.name))
            if not candidates:
                raise ValueError(
                    "contains no file named <id>.rank<r>.json; `tokenferry run --stats DIR` writes them"
                )
            path.stat()
            found |= {file.resolve(): file for file in candidates}
    traces = [file for file in found.values() if file.name.endswith(".trace.json")]
    return sorted(set(found.values()) - set(traces)), traces


def read_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))


class _Fields:
    """A JSON object with getters that validate type and range."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def _get(self, name: str, types: tuple[type, ...], expected: str) -> Any:
        if name not in self._fields:
            raise ValueError(f'has no field "{name}"')
        if type(self._fields[name]) not in types:
            raise ValueError(f'"{name}" is {reprlib.repr(self._fields[name])}, but must be {expected}')
        return self._fields[name]

    def get_string(self, name: str) -> str:
        return str(self._get(name, (str,), "a string"))

    def get_number(self, name: str, minimum: int = 0, maximum: int = 2**64) -> float:
        value: float = self._get(name, (int, float), "a number")
        if not minimum <= value <= maximum:
            raise ValueError(
                f'"{name}" is {reprlib.repr(value)}, but must be between {minimum} and {maximum}'
            )
        return value

    def get_integer(self, name: str, minimum: int = 0, maximum: int = 2**64) -> int:
        value = self.get_number(name, minimum, maximum)
        if value % 1:
            raise ValueError(f'"{name}" is {value}, but must be an integer')
        return int(value)

    def get_integers(self, name: str, length: int | None, maximum: int = 2**64) -> NumericArray:
        values = self._get(name, (list,), "a list")
        if length is not None and len(values) != length:
            raise ValueError(f'"{name}" has {len(values)} entries, but must have {length}')
        with contextlib.suppress(OverflowError):
            if set(map(type, values)) <= {int, float}:
                array = np.array(values, np.float64)
                if ((array >= 0) & (array <= float(maximum)) & (array == np.floor(array))).all():
                    return array
        raise ValueError(f'"{name}" must contain only integers between 0 and {maximum}')


def read_rank_file(path: Path) -> RankFile:
    with wrap_file_errors(path):
        text = read_text(path)
        if not text.strip():
            raise ValueError("is empty")
        content = json.loads(text)
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise ValueError(f'is not a file of statistics: it lacks "format": "{_FORMAT}"')
        fields = _Fields(content)
        if (version := fields.get_integer("version", 1)) > _VERSION:
            raise ValueError(
                f"has version {version} of the format, but this tokenferry reads only {_VERSION}; upgrade it"
            )
        size, expert_count = fields.get_integer("size", 1, MAX_RANKS), fields.get_integer("num_experts", 1)
        return RankFile(
            path=path,
            id=fields.get_string("id"),
            rank=fields.get_integer("rank", 0, size - 1),
            shape=ExchangeShape(
                size,
                expert_count,
                fields.get_integer("hidden"),
                fields.get_integer("topk"),
                fields.get_string("dtype"),
            ),
            host=fields.get_string("host"),
            pid=fields.get_integer("pid") if "pid" in content else None,
            device=fields.get_string("device"),
            started=fields.get_number("started", 0, _MAX_SECONDS),
            seconds=fields.get_number("seconds", 0, _MAX_SECONDS),
            rounds=fields.get_integer("rounds"),
            # float32 suffices: these dominate memory (R² values per exchange) and are shown to three digits.
            per_peer={name: fields.get_integers(name, size).astype(np.float32) for name in _PER_PEER_FIELDS},
            placement=fields.get_integers("placement", expert_count, size - 1).astype(np.int16),
            rows_per_expert=fields.get_integers("rows_per_expert", expert_count),
            masked=fields.get_integers("masked", None, size - 1).astype(int).tolist(),
        )
