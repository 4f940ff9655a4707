"""The one HTML table."""

import html
from collections.abc import Collection, Iterable, Sequence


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
