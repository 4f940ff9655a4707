"""One way to show a table in a terminal, in a notebook and in LaTeX.

Each cell is plain text, and may also know how LaTeX should typeset it.
"""

import math
from collections.abc import Collection
from typing import NamedTuple, Self

from .._core import Claim, html_table, number, shown_above

VACUOUS = "A vacuous value is no lower than what the loss's range alone gives."
# Significant digits on a screen and in a paper.
_DIGITS, _PRINTED_DIGITS = 4, 3
_ESCAPES = str.maketrans(
    {symbol: "\\" + symbol for symbol in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        # After a row's end, either would be read as an option of that line break.
        "[": "{[}",
        "*": "{*}",
    }
)
_SYMBOLS = {
    "E gen": r"$\mathrm{E}\,\mathrm{gen}$",
    "E|gen|": r"$\mathrm{E}\,|\mathrm{gen}|$",
    "E sup": r"$\mathrm{E}\sup$",
    "delta": r"$\delta$",
    "n": "$n$",
}


class Typeset(str):
    """Text that the library wrote, with its LaTeX. Any other string is escaped, and stays text."""

    latex: str

    def __new__(cls, text: str, latex: str) -> Self:
        cell = super().__new__(cls, text)
        cell.latex = latex
        return cell


def _latex_of(cell: str) -> str:
    return cell.latex if isinstance(cell, Typeset) else _one_line(cell).translate(_ESCAPES)


def _one_line(cell: str) -> str:
    return " ".join(cell.split())


def symbol(name: str) -> str:
    """The name of a quantity, as mathematics if it is one of the library's."""
    return Typeset(name, _SYMBOLS[name]) if name in _SYMBOLS else str(name)


def joined(*cells: str) -> str:
    """The cells that are not empty, as one."""
    cells = tuple(filter(None, cells))
    return Typeset(", ".join(cells), ", ".join(map(_latex_of, cells)))


def level(delta: float | None) -> str:
    if delta is None:
        return ""
    return Typeset(f"delta {delta:g}", rf"$\delta = {_mathematics(f'{delta:g}')}$")


def plain(value: float, spec: str = "g") -> str:
    """A number that is no claim, such as a ratio."""
    return Typeset(format(value, spec), f"${_mathematics(format(value, spec))}$")


def figure(claim: Claim) -> str:
    """A bound, rounded up, or an estimate with its standard error."""
    value, error = claim.value, claim.standard_error
    if math.isnan(value):
        return ""
    if claim.kind != "estimate":
        latex = _significant(shown_above(value, _PRINTED_DIGITS))
    elif error is None:
        latex = _significant(value)
    elif 0 < error < math.inf and math.isfinite(value):
        latex = _with_error(value, error)
    else:
        latex = rf"{_significant(value)} \pm {_mathematics(f'{error:g}')}"
    return Typeset(number(claim, _DIGITS), f"${latex}$")


def lower_limit(value: float) -> str:
    """A number that is known only from below, rounded down."""
    text, printed = (0 - shown_above(-value, digits) for digits in (_DIGITS, _PRINTED_DIGITS))
    return Typeset(f"{text:.{_DIGITS}g}", f"${_significant(printed)}$")


def _significant(value: float) -> str:
    return _mathematics(f"{value:#.{_PRINTED_DIGITS}g}".rstrip(".") if value else "0")


def _with_error(value: float, error: float) -> str:
    """Both, to the place of the error's second digit."""
    power = math.floor(math.log10(max(abs(value), error)))
    power = 0 if -4 <= power < _PRINTED_DIGITS else power
    value, error = value / 10.0**power, error / 10.0**power
    places = max(0, 1 - math.floor(math.log10(error)))
    pair = rf"{value:.{places}f} \pm {error:.{places}f}"
    return rf"({pair}) \times 10^{{{power}}}" if power else pair


def _mathematics(digits: str) -> str:
    mantissa, _, power = digits.partition("e")
    return rf"{mantissa} \times 10^{{{int(power)}}}" if power else digits.replace("inf", r"\infty")


class Grid(NamedTuple):
    header: list[str]
    # Groups of rows. A line or a rule stands between two groups.
    sections: list[list[list[str]]]
    # The columns that are aligned to the right.
    right: Collection[int]
    above: Collection[str] = ()
    below: Collection[str] = ()

    def plain_rows(self) -> list[list[str]]:
        blank = [""] * len(self.header)
        rows = [row for section in self.sections if section for row in (blank, *section)][1:]
        return [[*map(_one_line, row)] for row in (self.header, *rows)]


class Table:
    """A table that has a `Grid`."""

    def _grid(self) -> Grid:
        raise NotImplementedError

    def to_latex(self) -> str:
        """A ``tabular`` environment that needs no package, with the notes as comments.

        Bounds are rounded up to three digits, and estimates to their errors. Labels stay text.
        """
        grid = self._grid()
        columns = "".join("r" if i in grid.right else "l" for i in range(len(grid.header)))
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline"]
        for section in filter(None, ([grid.header], *grid.sections)):
            lines += [*(" & ".join(map(_latex_of, row)) + r" \\" for row in section), r"\hline"]
        notes = (f"% {_one_line(note)}" for note in (*grid.above, *grid.below))
        return "\n".join([*lines, r"\end{tabular}", *notes, ""])

    def __repr__(self) -> str:
        grid = self._grid()
        rows = grid.plain_rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        specs = [f"{'>' if i in grid.right else '<'}{width}" for i, width in enumerate(widths)]
        lines = ("  ".join(map(format, row, specs)).rstrip() for row in rows)
        return "\n".join([*map(_one_line, grid.above), *lines, *map(_one_line, grid.below)])

    def _repr_html_(self) -> str:
        grid = self._grid()
        header, *rows = grid.plain_rows()
        caption = " ".join(grid.above)
        return html_table(rows, header=header, caption=caption, notes=grid.below, right=grid.right)


def cost_of_choosing(deltas: Collection[float], what: str = "confidence bounds") -> list[str]:
    """The note that a table with several confidence statements needs.

    They may be about different losses, laws or targets, so it says nothing of their minimum.
    """
    if len(deltas) < 2:
        return []
    total = sum(deltas)
    together = f"with probability 1 - {total:g}" if total < 1 else "with no stated probability"
    return [
        f"Each delta is for one bound alone. All {len(deltas)} {what} hold together {together}, "
        "as does one that is chosen for its value."
    ]
