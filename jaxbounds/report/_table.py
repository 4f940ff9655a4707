"""The table of a comparison, for a terminal, a notebook, pandas and LaTeX."""

import dataclasses
import html
from collections.abc import Iterator, Mapping
from typing import Any

from .._core import shown_above
from ..optimize import Result

_NUMERIC = ("value", "ratio")
_LATEX = str.maketrans(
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


@dataclasses.dataclass(frozen=True)
class _Line:
    label: str
    target: str
    kind: str
    value: float
    standard_error: float | None
    delta: float | None
    ratio: float | None


class Comparison(Mapping[str, Result]):
    """What :func:`compare` returns: a mapping from each row's label to its :class:`Result`.

    Rows are grouped by what they bound, the tightest first. A ratio is a value over the size of
    the truth.

    Attributes:
        truth: the true value of each target that the problem knows or can estimate.
        omitted: the reason for each row that was left out, by label.

    >>> table = jb.compare(jb.examples.finite("mode-erm"), {"MI": jb.MutualInformation()})
    >>> print(f"{table['MI'].value / table.truth['E gen']:.3f}")
    1.428
    """

    def __init__(
        self,
        results: dict[str, Result],
        omitted: dict[str, str],
        truths: dict[str, tuple[float, float | None]],
    ) -> None:
        targets = [result.target for result in results.values()]
        order = sorted(results, key=lambda x: (targets.index(results[x].target), results[x].value))
        self._results = {label: results[label] for label in order}
        self._truths = truths
        self.truth = {target: float(value) for target, (value, _) in truths.items()}
        self.omitted = omitted

    def __getitem__(self, label: str) -> Result:
        return self._results[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each bound, indexed by label. It needs pandas."""
        import pandas as pd

        columns = [field.name for field in dataclasses.fields(_Line)]
        rows = [dataclasses.astuple(line) for line in self._lines()]
        frame = pd.DataFrame(rows, columns=pd.Index(columns))
        frame["truth"] = [self.truth.get(target) for target in frame["target"]]
        return frame.astype(dict.fromkeys([*columns[3:], "truth"], float)).set_index("label")

    def to_latex(self) -> str:
        """A ``tabular`` environment that needs no package. Labels stay text."""
        header, *rows = self._cells()
        lines = [
            " & ".join(cell.translate(_LATEX).replace("+/-", r"$\pm$") for cell in row) + r" \\"
            for row in (header, *rows)
        ]
        columns = "".join("r" if name in _NUMERIC else "l" for name in header)
        body = [r"\hline", lines[0], r"\hline", *lines[1:], r"\hline"]
        notes = [f"% {note}" for note in self._notes()]
        return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", *notes, ""])

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        specs = [
            f"{'>' if n in _NUMERIC else '<'}{w}" for n, w in zip(cells[0], widths, strict=True)
        ]
        lines = ["  ".join(map(format, row, specs)).rstrip() for row in cells]
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        header, *rows = self._cells()
        sides = ["right" if name in _NUMERIC else "left" for name in header]

        def line(tag: str, row: list[str]) -> str:
            cells = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in rows)
        notes = "".join(f"<div>{html.escape(note)}</div>" for note in self._notes())
        # The classes stop a notebook from reading dollar signs in a label as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table><thead>{line("th", header)}</thead>'
            f"<tbody>{body}</tbody></table>{notes}</div>"
        )

    def _lines(self) -> list[_Line]:
        lines = []
        for label, x in self.items():
            truth = abs(self.truth.get(x.target, 0))
            ratio = x.value / truth if truth > 0 else None
            lines.append(_Line(label, x.target, x.kind, x.value, x.standard_error, x.delta, ratio))
        return lines

    def _cells(self) -> list[list[str]]:
        """The header and the rows as text, with each truth above its bounds."""
        rows, unseen = [["bound", "bounds", "value", "ratio", "kind"]], dict(self._truths)
        for line in self._lines():
            if line.target in unseen:
                value, error = unseen.pop(line.target)
                kind = "" if error is None else "estimate"
                rows.append(["truth", line.target, _number(value, error), "", kind])
            value = line.value if line.kind == "estimate" else shown_above(line.value, 4)
            error = line.standard_error if line.kind == "estimate" else None
            ratio = (
                "" if line.ratio is None else f"{line.ratio:{'.2f' if line.ratio < 1e4 else '.2g'}}"
            )
            kind = line.kind if line.delta is None else f"{line.kind}, delta {line.delta:g}"
            rows.append([line.label, line.target, _number(value, error), ratio, kind])
        plain = all(row[4] in ("", "bound") for row in rows[1:])
        return [[" ".join(cell.split()) for cell in row[: 4 if plain else 5]] for row in rows]

    def _notes(self) -> list[str]:
        labels: dict[str, list[str]] = {}
        for label, reason in self.omitted.items():
            labels.setdefault(reason, []).append(label)
        notes = (f"Left out: {'; '.join(names)}: {reason}" for reason, names in labels.items())
        return [" ".join(note.split()) for note in notes]


def _number(value: float, error: float | None) -> str:
    return f"{value:.4g}" if error is None else f"{value:.4g} +/- {error:.2g}"
