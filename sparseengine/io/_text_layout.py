"""Where the header and the rows of a text table are, and what separates its cells."""

from __future__ import annotations

import collections
import csv
import itertools
import re
from typing import NamedTuple

from ._cloud import AXES, canonical_name
from ._numbers import SHEET_ERRORS, is_missing, is_number

__all__ = ["Layout", "find_layout", "is_filler", "split", "text_lines"]

_DELIMITERS = (";", "\t", "|", ",", None)  # None: any run of white space
_COMMENT_MARKS = ("#", "//", "%", "```")
_SAMPLE_LINES = 500
_MAX_CELL_LINES = 50
_OPEN_QUOTE = re.compile(r'(^|[,;\t|])"([^"]|"")*$')
_UNITS = re.compile(r"\s*[(\[][^)\]]{0,20}[)\]]")
_AXIS_AFFIX = r"(?:coord|coordinate|pos|position|point|points|m|ft)"
_AXIS_NAME = re.compile(rf"(?:{_AXIS_AFFIX}_?)?([xyz])(?:_?{_AXIS_AFFIX})?")
_AXIS_WORDS = {
    "x": ("easting", "east", "e"),
    "y": ("northing", "north", "n"),
    "z": ("elevation", "elev", "height", "altitude", "alt", "h"),
}


class Layout(NamedTuple):
    delimiter: str | None
    width: int
    start: int  # index of the first line of data
    header: str | None  # the line that has the names
    names: list[str] | None
    doubtful: int | None = None  # index of a line that may be a title or a header


def text_lines(text: str) -> list[str]:
    for old, new in (("\r\n", "\n"), ("\r", "\n"), ("\ufeff", ""), ("\x1a", ""), ("\u2212", "-")):
        text = text.replace(old, new)
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise ValueError(
            f"is not a text file, or is damaged: line {line} holds a NUL byte; UTF-16 needs its BOM"
        )
    lines = text.split("\n")
    return _joined_quotes(lines) if '"' in text else lines


def _joined_quotes(lines: list[str]) -> list[str]:
    """Put a quoted cell with line breaks on one line; blank lines keep the numbering."""
    for i, line in enumerate(lines):
        if line.count('"') % 2 and _OPEN_QUOTE.search(line) and not is_filler(line):
            quotes = 1
            for j in range(i + 1, min(i + _MAX_CELL_LINES, len(lines))):
                quotes += lines[j].count('"')
                if quotes % 2 == 0:
                    # Two stray quotes must not swallow the points between them.
                    if not any(map(_row_shape, lines[i + 1 : j])):
                        lines[i : j + 1] = ["\n".join(lines[i : j + 1])] + [""] * (j - i)
                    break
    return lines


def is_filler(line: str) -> bool:
    """Whether `line` is a comment, a rule, or has nothing in its cells."""
    line = line.lstrip(' \t\u00a0,;|"=-')
    return not line or (
        line.startswith(_COMMENT_MARKS) and not line.lower().startswith(SHEET_ERRORS)
    )


def split(line: str, delimiter: str | None) -> list[str]:
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    line = line if delimiter else line.strip().replace("\t", " ")
    try:
        cells = next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True))
    except csv.Error:  # a line break outside quotes: this is not the line's delimiter
        return [line]
    return [cell.strip() for cell in cells]


def _row_shape(line: str) -> tuple[str | None, int] | None:
    """The delimiter and width under which `line` could be a point."""
    for delimiter in _DELIMITERS:
        cells = split(line, delimiter)
        # Between commas, "5 100" is more likely the ends of two numbers than one number.
        if sum(is_number(c) and not (delimiter == "," and " " in c) for c in cells) >= 3:
            return delimiter, len(cells)
    return None


def _with_axes(names: list[str]) -> list[str] | None:
    """`names` with the three coordinates called x, y and z, or None if one is not there."""
    short = [canonical_name(_UNITS.sub("", name)) for name in names]
    spelled = [match[1] if (match := _AXIS_NAME.fullmatch(name)) else None for name in short]
    names = list(names)
    for axis in AXES:
        places = [short.index(axis)] if axis in short else []
        places += [i for i, name in enumerate(spelled) if name == axis]
        places += [short.index(word) for word in _AXIS_WORDS[axis] if word in short]
        if not places:
            return None
        names[places[0]] = axis
    return names


def _header_names(line: str, delimiter: str | None, width: int | None) -> list[str] | None:
    """The column names, if `line` has x, y and z among them."""
    text = re.sub(r"(?i)^\s*[#/%]*\s*((columns|fields)\s*:)?", "", line, count=1)
    text = line if line[:1] == delimiter else text
    for candidate in (delimiter, *_DELIMITERS):
        cells = split(text if candidate else _UNITS.sub("", text), candidate)
        if names := _with_axes(cells):
            is_prose = is_filler(line) or candidate is None
            # A sentence about x, y and z is a title, where a short list of names is a mistake.
            if width is None or len(names) <= width or not is_prose:
                return names
            return None
    return None


def _has_values(line: str, delimiter: str | None) -> bool:
    cells = split(line, delimiter)
    return any(map(is_number, cells)) or all(map(is_missing, cells))


def find_layout(lines: list[str], has_names: bool) -> Layout:
    """Take the commonest shape among the first lines as that of a row, and look above it."""
    content = (i for i, line in enumerate(lines) if not is_filler(line))
    shapes = {i: _row_shape(lines[i]) for i in itertools.islice(content, _SAMPLE_LINES)}
    votes = collections.Counter(shape for shape in shapes.values() if shape)
    if not votes:
        last = max(shapes, default=-1)
        if last >= 0 and (names := _header_names(lines[last], None, None)):
            return Layout(None, len(names), last + 1, lines[last], names)
        if last >= 0 and lines[last].strip() == "0":
            return Layout(None, 3, last + 1, None, None)
        raise ValueError("has no points: none of its first lines holds three numbers")
    delimiter, width = max(votes, key=lambda shape: (votes[shape], shape[1]))
    start = next(i for i, shape in shapes.items() if shape == (delimiter, width))

    above = [i for i in shapes if i < start]
    for i in reversed(range(max(start - _SAMPLE_LINES, 0), start)):
        if names := _header_names(lines[i], delimiter, width):
            # Units may follow the names, but a line with values is a row, however damaged.
            rows = (j for j in above if j > i and _has_values(lines[j], delimiter))
            return Layout(delimiter, width, next(rows, start), lines[i], names)

    for i in reversed(above):
        cells = split(lines[i], delimiter)
        values = sum(is_number(cell) or is_missing(cell) for cell in cells if cell)
        filled = sum(map(bool, cells))
        # A title may have numbers after its first word too, but not a row's worth of decimals.
        has_decimals = len(cells) == width and all(re.search("[.,][0-9]", c) for c in cells[1:])
        is_title = "".join(cells[:1])[:1].isalpha() and not has_decimals
        is_damaged_row = values >= max(2, filled - 1) and not is_title
        if values == width or is_damaged_row:
            start = i
        elif values == 0 and filled == width and not has_names:
            if not delimiter and width == 3:  # Many titles have three words.
                return Layout(delimiter, width, start, None, None, doubtful=i)
            raise ValueError(
                f"line {i + 1} looks like a header, but does not name x, y and z: "
                f"{lines[i][:80]!r}; pass columns= with a name for each column"
            )
        else:
            break
    return Layout(delimiter, width, start, None, None)
