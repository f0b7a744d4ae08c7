"""Reads CSV tables of token counts per expert."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

_DELIMITERS = ",;\t|"
# numpy.savetxt writes "# " before the header.
_EXPERT_COLUMN = re.compile(r"[#\s]*(?:e|expert)[ _-]?(\d+)\s*", re.IGNORECASE)
# The labels of a spreadsheet's summary rows, such as "Total:", "Grand Total" or "arxiv Total".
_SUMMARY_LABEL = re.compile(r"\W*((\S+ )?(sub)?totals?|sum|mean|average)\W*", re.IGNORECASE)
# Accepts thousands separators other than a dot: 1.000 is ambiguous.
_COUNT = re.compile(r"\+?(\d{1,18}|\d{1,3}(?:[,'\u2019_\s]\d{3}){1,5})(?:[.,]0{1,2})?")


def read_counts(path: Path, row: int) -> list[int]:
    """Returns the counts in data row `row` (1-based). Columns e0, e1, ... are the experts."""
    rows = _read_rows(path)
    if not 1 <= row <= len(rows):
        raise ValueError(f"--row is {row}, but {path} has {len(rows)} rows of counts")
    return rows[row - 1]


def read_all_counts(path: Path) -> list[list[int]]:
    if not (rows := _read_rows(path)):
        raise ValueError(f"{path} has no rows of counts")
    return rows


def _read_rows(path: Path) -> list[list[int]]:
    """Returns the counts of each data row. Skips empty rows, comments, summary rows and repeated headers."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    records = _read_records(path, lines, *_find_header(path, lines))
    location, header = next(records)
    columns = _get_expert_columns(location, header)
    rows: dict[str, list[int]] = {}
    for location, cells in records:
        if experts := _find_experts(cells):
            if experts != _find_experts(header):
                raise ValueError(f"{location}: this header has other expert columns than the first header")
        elif any(map(str.strip, cells)) and not any(map(_SUMMARY_LABEL.fullmatch, cells)):
            rows[location] = _parse_row(location, cells, columns, header)
    _check_no_total_row(rows)
    return list(rows.values())


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Returns the index of the first line that names experts, and its delimiter."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if _find_experts(line.replace('"', "").split(delimiter)):
                return index, delimiter
    raise ValueError(f"{path} has no header with a column for each expert, such as e0,e1,e2")


def _read_records(
    path: Path, lines: list[str], header_index: int, delimiter: str
) -> Iterator[tuple[str, list[str]]]:
    """Yields the location and the cells of the header and of each later record. A comment has no cells."""
    body = ["" if line.lstrip().startswith("#") else line for line in lines[header_index + 1 :]]
    reader = csv.reader(
        (f"{line}\n" for line in [lines[header_index], *body]),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    while True:
        location = f"{path}, line {header_index + reader.line_num + 1}"
        try:
            yield location, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(f"{location}: invalid CSV ({error}); check for an unclosed quote") from None


def _find_experts(cells: list[str]) -> list[tuple[int, int]]:
    """Returns (expert, column) of the cells that name an expert, or [] if fewer than two do."""
    matches = enumerate(map(_EXPERT_COLUMN.fullmatch, cells))
    found = sorted((int(match[1]), column) for column, match in matches if match)
    return found if len(found) > 1 else []


def _get_expert_columns(location: str, header: list[str]) -> list[int]:
    """Returns the column index of each expert. Experts are numbered from 0 or 1."""
    if not (experts := _find_experts(header)):
        raise ValueError(f"{location}: the expert names are in one quoted cell; expected a column for each")
    for expected, (expert, _) in enumerate(experts, start=min(experts[0][0], 1)):
        if expert != expected:
            raise ValueError(f"{location}: expected a column for expert {expected}, not {expert}")
    # A misnamed first or last expert leaves no gap in the numbering.
    for cell in header:
        if (match := _EXPERT_COLUMN.match(cell)) and int(match[1]) in (experts[0][0] - 1, experts[-1][0] + 1):
            raise ValueError(f"{location}: rename the column {cell!r}, to e{match[1]} if it is an expert")
    return [column for _, column in experts]


def _parse_row(location: str, cells: list[str], columns: list[int], header: list[str]) -> list[int]:
    # A missing cell would shift a later column, such as a total, into an expert's.
    if any(map(str.strip, header[len(cells) :] + cells[len(header) :])):
        raise ValueError(f"{location}: {len(cells)} cells, but the header has {len(header)}")
    return [_parse_count(cells[column], f"{location}, expert {e}") for e, column in enumerate(columns)]


def _parse_count(cell: str, location: str) -> int:
    if not (match := _COUNT.fullmatch(cell.strip())):
        raise ValueError(f"{location}: {cell!r} is not a count; expected an integer, such as 1200")
    return int(re.sub(r"\D", "", match[1]))


def _check_no_total_row(rows: dict[str, list[int]]) -> None:
    """Rejects a row that is the sum of two or more others: it is a total without a recognized label."""
    nonzero_rows = {location: counts for location, counts in rows.items() if any(counts)}
    column_sums = [sum(column) for column in zip(*nonzero_rows.values(), strict=True)]
    for location, counts in nonzero_rows.items():
        if len(nonzero_rows) > 2 and [2 * count for count in counts] == column_sums:
            raise ValueError(f'{location}: this row is the sum of the others; delete it or label it "Total"')
