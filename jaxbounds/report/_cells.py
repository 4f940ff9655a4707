"""The cells of a table. Each is plain text, and may also know how LaTeX should typeset it."""

import math
from typing import Self

from .._core import Claim, number, shown_above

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


def latex_of(cell: str) -> str:
    return cell.latex if isinstance(cell, Typeset) else one_line(cell).translate(_ESCAPES)


def one_line(cell: str) -> str:
    return " ".join(cell.split())


def symbol(name: str) -> str:
    """The name of a quantity, as mathematics if it is one of the library's."""
    return Typeset(name, _SYMBOLS[name]) if name in _SYMBOLS else str(name)


def joined(*cells: str) -> str:
    """The cells that are not empty, as one."""
    cells = tuple(filter(None, cells))
    return Typeset(", ".join(cells), ", ".join(map(latex_of, cells)))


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
