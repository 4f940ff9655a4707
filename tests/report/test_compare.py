import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxbounds as jb
from jaxbounds import __main__
from jaxbounds.report import _compare
from tests.finite.cases import ordinary

LABEL = r"<b>50% & $x_1$ \input{a}</b>"


@pytest.fixture(scope="module")
def table():
    bounds = {LABEL: jb.MutualInformation(), "chain": jb.Chain(levels=2)}
    return jb.compare(ordinary(), bounds, extra=[jb.Decorrelation()])


def test_each_row_is_set_beside_the_truth_that_it_bounds(table):
    frame, problem = table.to_pandas(), ordinary()
    assert list(frame.index) == list(table) == ["chain", LABEL, "Decorrelation"]
    truths = [problem.true_gap(), problem.true_gap(), problem.true_gap(absolute=True)]
    np.testing.assert_allclose(frame["ratio"], frame["value"] / truths)
    assert table["chain"].value == jb.tighten(jb.Chain(levels=2), problem).value


def test_a_printed_bound_is_rounded_up(table):
    for line in str(table).splitlines():
        for label, result in table.items():
            if line.startswith(label):
                assert result.value <= float(line.split()[-2]) <= result.value * 1.001


def test_labels_stay_text(table):
    assert r"&lt;b&gt;50% &amp; $x_1$ \input{a}&lt;/b&gt;" in table._repr_html_()
    assert r"50\% \& \$x\_1\$ \textbackslash{}input\{a\}" in table.to_latex()
    assert r"E\textbar{}gen\textbar{}" in table.to_latex()


def test_a_row_that_lacks_its_data_is_left_out_with_the_reason(monkeypatch):
    rows = [row for row in _compare.CATALOGUE if row.per_sample or "Partition" in row.label]
    monkeypatch.setattr(_compare, "CATALOGUE", rows)
    table = jb.compare(jb.FiniteProblem([0.5, 0.5], np.eye(2), 1 - np.eye(2)))
    assert list(table) == ["Partition chain"] and table.truth == {}
    assert table.omitted["Chain, per sample"].startswith("the problem has no counts")
    assert "Left out: Chain, per sample; " in str(table) and str(table).count("no counts") == 1


def test_the_command_prints_the_table(monkeypatch, capsys):
    labels = ("Chain,", "Mutual", "Conditional mutual")
    rows = [row for row in _compare.CATALOGUE if row.label.startswith(labels)]
    monkeypatch.setattr(_compare, "CATALOGUE", rows)
    __main__.main(["mode-erm"])
    lines = {line.split("  ")[0]: line.split()[-1:] for line in capsys.readouterr().out.split("\n")}
    assert lines["Chain, per sample"] == ["1.00"]
    assert lines["Mutual information (Xu-Raginsky)"] == ["1.43"]
    assert "Add --all for 1 more bounds, which takes longer." in lines
    __main__.main(["mode-erm", "--all"])
    assert "Conditional mutual information" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        __main__.main(["--help"])
    assert "circle" in capsys.readouterr().out


def test_the_plots_show_the_result(table):
    def drawn(plot, *arguments, **options):
        ax = Figure().subplots()
        assert plot(*arguments, ax=ax, **options) is ax
        ax.figure.draw_without_rendering()
        return ax

    result, open_figures = table["chain"], plt.get_fignums()
    widths = [bar.get_width() for bar in drawn(jb.plot.comparison, table).patches]
    np.testing.assert_allclose(widths, table.to_pandas()["ratio"])
    heights = [bar.get_height() for bar in drawn(jb.plot.shares, result).patches]
    assert sum(heights) == pytest.approx(result.value)
    heights = [bar.get_height() for bar in drawn(jb.plot.prior, result).patches]
    np.testing.assert_allclose(heights, [*result.prior, *ordinary().weights @ ordinary().posterior])
    image = drawn(jb.plot.coupling, result, level=1, scenario=2).images[0].get_array()
    np.testing.assert_allclose(image, result.couplings()[1, 2])
    np.testing.assert_allclose(drawn(jb.plot.history, result).lines[0].get_ydata(), result.history)
    lines = drawn(jb.plot.against_n, [3, 4], [table, table]).lines
    assert len(lines) == 5 and lines[0].get_ydata()[1] == result.value
    (line,) = drawn(jb.plot.tails, [1, 2], {LABEL: [0.5, 0]}).lines
    assert list(line.get_ydata()) == [0.5, 0]
    assert plt.get_fignums() == open_figures


def test_two_rows_may_be_the_first_to_need_ott():
    program = (
        "import jaxbounds as jb; from tests.finite.cases import ordinary;"
        "print(len(jb.compare(ordinary(), [jb.Wasserstein(), jb.GeodesicChain(entropic=False)])))"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True) == "2\n"
