"""What every result claims, and the one way to say it in text and to set it in an HTML table."""

import dataclasses
import html
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol

from ._precision import shown_above

KINDS = ("bound", "confidence bound", "estimate")


class Claim(Protocol):
    """The four attributes that every result has."""

    @property
    def value(self) -> float: ...

    @property
    def kind(self) -> str:
        """One of `KINDS`. An estimate is a Monte Carlo estimate, and guarantees nothing."""
        ...

    @property
    def delta(self) -> float | None:
        """The probability with which a confidence bound may fail."""
        ...

    @property
    def standard_error(self) -> float | None: ...


@dataclasses.dataclass(frozen=True)
class Figure:
    """A claim, with no witness."""

    value: float
    kind: str = "bound"
    standard_error: float | None = None
    delta: float | None = None
    # If it is from independent runs, the term of each.
    terms: Any = dataclasses.field(default=None, compare=False, repr=False)
    # What the same runs show of where the value comes from: "shares", and "labels" or "nats".
    parts: Any = dataclasses.field(default=None, compare=False, repr=False)


def number(claim: Claim, digits: int = 6) -> str:
    """A bound rounded up, or an estimate with its standard error."""
    if claim.kind != "estimate":
        return f"{shown_above(claim.value, digits):.{digits}g}"
    error = "" if claim.standard_error is None else f" +/- {claim.standard_error:.2g}"
    return f"{claim.value:.{digits}g}{error}"


def statement(claim: Claim, subject: str, digits: int = 6, *, of_bound: bool = False) -> str:
    """The claim about `subject` as a sentence. `of_bound`: an estimate is of a bound on it."""
    value = number(claim, digits)
    if claim.kind == "estimate" and of_bound:
        return f"{value}, an estimate of a bound on {subject}"
    if claim.kind == "estimate":
        return f"{subject} is about {value}"
    chance = "" if claim.delta is None else f" with probability 1 - {claim.delta:g}"
    return f"{subject} <= {value}{chance}"


def html_table(
    rows: Iterable[Sequence[str]],
    *,
    header: Sequence[str] = (),
    caption: str = "",
    notes: Iterable[str] = (),
    right: Collection[int] = (),
) -> str:
    """A table of text, all of it escaped. Without a header, the first column heads the rows.

    `right` lists the columns that are aligned to the right.
    """

    def line(row: Sequence[str], headings: int) -> str:
        cells = (
            _tag("th" if i < headings else "td", text, "right" if i in right else "left")
            for i, text in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    head = _tag("caption", caption) if caption else ""
    head += f"<thead>{line(header, len(header))}</thead>" if header else ""
    body = "".join(line(row, 0 if header else 1) for row in rows)
    below = "".join(_tag("div", note) for note in notes)
    # The classes stop a notebook from reading dollar signs in a label as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><table>{head}<tbody>{body}</tbody></table>'
        f"{below}</div>"
    )


def _tag(name: str, text: str, side: str = "left") -> str:
    return f'<{name} style="text-align:{side}">{html.escape(text)}</{name}>'
