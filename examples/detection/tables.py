"""CSV files."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from io import StringIO
from pathlib import Path

from sparseengine import io


def write_table(path: Path, rows: Sequence[Sequence[object]], inputs: Sequence[Path] = ()) -> None:
    text = StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    with io.atomic_write(path, inputs) as file:
        file.write(text.getvalue().encode())
