"""Groups rank files into exchanges and exchanges into runs, and sums their counters."""

from collections.abc import Iterable, Sequence

import numpy as np

from tokenferry._cli.report.files import NumericArray, RankFile, ReportError


class ExchangeFiles:
    """The rank files that have the same exchange id."""

    def __init__(self, files: Sequence[RankFile]) -> None:
        ordered = sorted(files, key=lambda file: (file.rounds, file.seconds))
        self.files = {file.rank: file for file in ordered}  # the later of two copies wins
        self.latest = ordered[-1]
        for file in files:
            if file.shape != self.latest.shape:
                differences = ", ".join(
                    f"{name} is {value}, not {expected}"
                    for name, value in vars(file.shape).items()
                    if value != (expected := getattr(self.latest.shape, name))
                )
                raise ReportError(f"{file.path}: has the same id as {self.latest.path}, but {differences}")
        self.size = self.latest.shape.size
        self.hosts = {rank: file.host for rank, file in self.files.items()}
        self.processes = {rank: (file.host, file.pid) for rank, file in self.files.items()}
        self.started = min(file.started for file in files)
        self.ended = max(file.started + file.seconds for file in files)


def _is_same_run(earlier: Sequence[ExchangeFiles], later: ExchangeFiles) -> bool:
    first = earlier[0]
    return (
        later.size == first.size
        and all(first.processes.get(rank, process) == process for rank, process in later.processes.items())
        and any(later.started <= exchange.ended for exchange in earlier)
    )


def group_into_runs(files: Iterable[RankFile]) -> list[list[ExchangeFiles]]:
    """Returns the runs, latest start first. A run's exchanges have the same processes and overlap in time."""
    by_id: dict[str, list[RankFile]] = {}
    for file in files:
        by_id.setdefault(file.id, []).append(file)
    runs: list[list[ExchangeFiles]] = []
    for exchange in sorted(
        map(ExchangeFiles, by_id.values()), key=lambda exchange: (exchange.started, exchange.ended)
    ):
        if run := next((run for run in runs if _is_same_run(run, exchange)), None):
            run.append(exchange)
        else:
            runs.append([exchange])
    return runs[::-1]


class RunTotals:
    """Summed counters of one run's exchanges. Matrix element [r, p] is what rank r recorded for peer p."""

    def __init__(self, exchanges: Sequence[ExchangeFiles]) -> None:
        self.exchanges = exchanges
        self.size = size = exchanges[0].size
        self.started = min(exchange.started for exchange in exchanges)
        # Host clocks differ, so a duration is computed from the files of one rank.
        first, last = np.full(size, np.inf), np.full(size, -np.inf)
        self.hosts: dict[int, str] = {}
        self.devices: set[str] = set()
        self.masked: set[int] = set()
        self.rounds = sum(exchange.latest.rounds for exchange in exchanges)
        self.rounds_written = np.zeros(size)
        self.rows = np.zeros(size)
        self.waits, self.waited_s, self.longest_s, self.sent_bytes, self.returned_bytes = np.zeros(
            (5, size, size)
        )
        for exchange in exchanges:
            self.rows += np.bincount(exchange.latest.placement, exchange.latest.rows_per_expert, size)
            self.hosts |= exchange.hosts
            for rank, file in exchange.files.items():
                first[rank] = min(first[rank], file.started)
                last[rank] = max(last[rank], file.started + file.seconds)
                self._add_file(file)
        self.seconds = float((last - first).max())
        # A rank writes its first file before round 1; such a file has no data.
        self.present: NumericArray = self.rounds_written > 0 if self.rounds else np.isfinite(first)
        for matrix in (self.waits, self.waited_s, self.longest_s):
            np.fill_diagonal(matrix, 0)

    def _add_file(self, file: RankFile) -> None:
        rank, peers = file.rank, file.per_peer
        self.devices.add(file.device)
        self.masked.update(file.masked)
        self.rounds_written[rank] += file.rounds
        self.waits[rank] += peers["waits"]
        self.waited_s[rank] += peers["waited_ns"] / 1e9
        self.longest_s[rank] = np.maximum(self.longest_s[rank], peers["longest_wait_ns"] / 1e9)
        self.sent_bytes[rank] += peers["sent_bytes"]
        self.returned_bytes[rank] += peers["returned_bytes"]

    @property
    def coverage(self) -> NumericArray:
        """The fraction of all rounds that each rank's files cover."""
        return self.rounds_written / self.rounds if self.rounds else self.present.astype(float)

    def mean_by_column(self, matrix: NumericArray) -> NumericArray:
        """For each rank, the mean of what its peers recorded for it. Each peer counts by its `coverage`."""
        means: NumericArray = matrix.sum(axis=0) / np.maximum(self.coverage.sum() - self.coverage, 1)
        return means

    def mean_by_row(self, matrix: NumericArray) -> NumericArray:
        """For each rank, the mean of what it recorded for its peers."""
        means: NumericArray = matrix.sum(axis=1) / max(self.size - 1, 1)
        return means
