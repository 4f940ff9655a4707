"""One way to show a table in a terminal, in a notebook and in LaTeX."""

from collections.abc import Collection
from typing import NamedTuple

from .._core import html_table
from ._cells import latex_of, one_line

VACUOUS = "A vacuous value is no lower than what the loss's range alone gives."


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
        return [[*map(one_line, row)] for row in (self.header, *rows)]


class Shown:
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
            lines += [*(" & ".join(map(latex_of, row)) + r" \\" for row in section), r"\hline"]
        notes = (f"% {one_line(note)}" for note in (*grid.above, *grid.below))
        return "\n".join([*lines, r"\end{tabular}", *notes, ""])

    def __repr__(self) -> str:
        grid = self._grid()
        rows = grid.plain_rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        specs = [f"{'>' if i in grid.right else '<'}{width}" for i, width in enumerate(widths)]
        lines = ("  ".join(map(format, row, specs)).rstrip() for row in rows)
        return "\n".join([*map(one_line, grid.above), *lines, *map(one_line, grid.below)])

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
