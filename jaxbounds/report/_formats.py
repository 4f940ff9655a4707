"""A table of text cells, whose first row is the header, for a terminal and for LaTeX."""

from collections.abc import Collection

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


def as_text(cells: list[list[str]], right: Collection[int], notes: list[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    specs = [f"{'>' if i in right else '<'}{width}" for i, width in enumerate(widths)]
    return "\n".join([*("  ".join(map(format, row, specs)).rstrip() for row in cells), *notes])


def as_latex(cells: list[list[str]], right: Collection[int], notes: list[str]) -> str:
    header, *rows = (
        " & ".join(cell.translate(_LATEX).replace("+/-", r"$\pm$") for cell in row) + r" \\"
        for row in cells
    )
    columns = "".join("r" if i in right else "l" for i in range(len(cells[0])))
    body = [r"\hline", header, r"\hline", *rows, r"\hline"]
    comments = [f"% {note}" for note in notes]
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", *body, r"\end{tabular}", *comments, ""])
