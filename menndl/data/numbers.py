"""Read numbers and yes-or-no cells as people and spreadsheets write them."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from menndl.errors import MenndlError

MISSING_MARKS = {"", "na", "n/a", "nan", "null", "?", "-", "#n/a"}
MISSING_CODES = (-9, -99, -999, -9999, -32767, -32768, -99999, 999, 9999, 99999)
_NUMBER = re.compile(r"[+-]?(?=[.,]?\d)[\d.,]+(e[+-]?\d+)?", re.ASCII)
# By the decimal mark: a number that has it, and perhaps the other mark between its thousands.
_STYLES = {
    point: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{between}]\d{{3}})+)([{point}]\d*)?(e[+-]?\d+)?")
    for point, between in ((".", ","), (",", "."))
}
_PLAIN = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "})
_BITS = {"false": 0.0, "no": 0.0, "true": 1.0, "yes": 1.0}


def _plain(cell: str) -> str:
    return re.sub(r"(?<=\d)[ '](?=\d{3}\b)", "", cell.translate(_PLAIN).strip().lower())


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(_plain(cell)))


def is_fractional(cell: str) -> bool:
    return bool(re.search(r"[.,]\d*[1-9]", cell)) and is_number(cell)


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING_MARKS


def are_numbers(cells: Collection[str]) -> bool:
    return any(map(is_number, cells)) and all(is_number(cell) or is_missing(cell) for cell in cells)


def parse_numbers(cells: Sequence[str], what: str) -> np.ndarray:
    """Read cells that share a decimal mark. Missing ones become NaN, and `what` names them in an error."""
    texts = {cell: _plain(cell) for cell in dict.fromkeys(cells) if not is_missing(cell)}
    if odd := [cell for cell in texts if not is_number(cell)]:
        raise MenndlError(f"{what} holds {odd[0]!r}, which is no number. Write it without a unit, or empty its cell.")
    points = [point for point, style in _STYLES.items() if all(map(style.fullmatch, texts.values()))]
    if (with_comma := [cell for cell in texts if "," in cell]) and len(points) != 1:
        raise MenndlError(
            f"{what} holds {with_comma[0]!r}, whose comma may mark decimals or thousands. "
            "Write every number with a decimal point, and with nothing between its thousands."
        )
    if not points:
        odd = [cell for cell, text in texts.items() if not _STYLES["."].fullmatch(text)]
        raise MenndlError(f"{what} holds {odd[0]!r}, which is no number. Mend it, or empty its cell.")
    between = "," if points[0] == "." else "."
    values = {cell: float(text.replace(between, "").replace(",", ".")) for cell, text in texts.items()}
    return np.array([values.get(cell, np.nan) for cell in cells])


def bit_of(cell: str) -> float | None:
    """Read a cell as 0, 1 or -1, as NaN if it is missing, or as None if it is anything else."""
    if is_missing(cell):
        return np.nan
    with suppress(ValueError):
        return value if (value := float(cell.replace(",", "."))) in (-1, 0, 1) else None
    return _BITS.get(cell.lower())
