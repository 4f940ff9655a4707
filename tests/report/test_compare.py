import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxbounds as jb
from jaxbounds import __main__
from jaxbounds._core import STOP, check_interrupt
from jaxbounds.bounds import Row
from jaxbounds.report import _catalogue
from tests.shared.finite import ordinary

LABEL = r"<b>50% & $x_1$ \input{a}</b>"


class Constant(jb.Bound):
    value: np.ndarray

    def __call__(self, problem, params):
        return jnp.asarray(self.value)


@pytest.fixture(scope="module")
def table():
    bounds = {LABEL: jb.MutualInformation(), "chain": jb.Chain(levels=2)}
    return jb.compare(ordinary(), bounds, extra=[jb.Decorrelation()], best_possible=True)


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


def test_the_best_possible_stands_beside_the_truth_rounded_down(table):
    truth, least = str(table).splitlines()[1:3]
    assert truth.startswith("truth") and least.startswith("best possible")
    assert table.best_possible == jb.best_possible(ordinary()).value <= table["chain"].value
    assert 0.999 * table.best_possible <= float(least.split()[-2]) <= table.best_possible


def test_labels_stay_text(table):
    assert r"&lt;b&gt;50% &amp; $x_1$ \input{a}&lt;/b&gt;" in table._repr_html_()
    assert r"50\% \& \$x\_1\$ \textbackslash{}input\{a\}" in table.to_latex()
    assert r"$\mathrm{E}\,|\mathrm{gen}|$" in table.to_latex()


def test_a_row_that_lacks_its_data_is_left_out_with_the_reason(monkeypatch):
    rows = [row for row in _catalogue.CATALOGUE if row.per_sample or "Partition" in row.label]
    monkeypatch.setattr(_catalogue, "CATALOGUE", rows)
    table = jb.compare(jb.FiniteProblem([0.5, 0.5], np.eye(2), 1 - np.eye(2)))
    assert list(table) == ["Partition chain"] and table.truth == {}
    assert table.omitted["Chain, per sample"].startswith("the problem has no counts")
    assert "Left out: Chain, per sample; " in str(table) and str(table).count("no counts") == 1


def test_a_row_under_the_truth_is_marked_everywhere(table):
    truth = float(ordinary().true_gap())
    rows = {"false": Constant(np.array(0.999 * truth)), "exact": Constant(np.array(truth))}
    with pytest.warns(UserWarning, match="Under the truth: false\\. "):
        marked = jb.compare(ordinary(), rows)
    assert marked.under_truth == ["false"] and table.under_truth == []
    assert marked.to_pandas()["under_truth"].tolist() == [True, False]
    for shown in (str(marked), marked.to_latex(), marked._repr_html_()):
        assert shown.count("UNDER THE TRUTH") == 1


def test_a_theorem_names_its_paper(monkeypatch):
    row = Row("New (Theorem 1)", jb.MutualInformation(), note="Recalled.")
    monkeypatch.setattr(_catalogue, "CATALOGUE", [row])
    table = jb.compare(ordinary())
    assert list(table) == [row.label]
    assert str(table).endswith("Chu and Raginsky (2023).\nRecalled.")
    assert "Chu" not in str(jb.compare(ordinary(), {"Mine (Theorem 1)": row.bound}))


def test_a_table_comes_back_whole(table, tmp_path):
    table.save(tmp_path / "table.npz")
    loaded = jb.load(tmp_path / "table.npz")
    assert str(loaded) == str(table) and loaded.to_pandas().equals(table.to_pandas())
    assert loaded["chain"].verify() == pytest.approx(table["chain"].value, rel=1e-12)


def test_each_of_your_own_rows_comes_back_through_like(tmp_path):
    rows = {"one": Constant(np.array(1.0)), "two": Constant(np.array([2.0])[0])}
    table = jb.compare(ordinary(), rows, extra=[jb.MutualInformation()])
    table.save(tmp_path / "table.npz")
    bare = jb.load(tmp_path / "table.npz")
    with pytest.raises(ValueError, match="like="):
        bare["one"].verify()
    # Saving again what was opened without its code loses nothing.
    bare.save(tmp_path / "table.npz")
    blank = dict.fromkeys(rows, Constant(np.array(0.0)))
    for like in (blank, (ordinary(), blank), table):
        loaded = jb.load(tmp_path / "table.npz", like=like)
        assert [x.verify() for x in loaded.values()] == [x.value for x in table.values()]


def test_the_rows_are_computed_with_the_callers_settings():
    class Where(Constant):
        def init(self, problem):
            seen.append((jax.config.jax_default_device, jax.config.jax_default_matmul_precision))
            return {}

    seen, device = [], jax.devices()[-1]
    with jax.default_device(device), jax.default_matmul_precision("bfloat16"):
        jb.compare(ordinary(), [Where(np.array(1.0))])
    assert set(seen) == {(device, "bfloat16")}


def test_ctrl_c_reaches_a_row_that_is_reporting(request):
    class Endless(Constant):
        def init(self, problem):
            if once.acquire(blocking=False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert STOP.get().wait(60)
            check_interrupt()

    # A shell starts a background job with the signal ignored.
    once, before = threading.Lock(), signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    table = jb.compare(ordinary(), {"first": jb.MutualInformation(), "b": Endless(np.array(1.0))})
    assert table.omitted["b"] == "interrupted" and {*table, *table.omitted} == {"first", "b"}


def test_the_command_keeps_its_compiled_code_in_the_cache_folder(tmp_path):
    program = "from jaxbounds.report import _catalogue as c; c.CATALOGUE = c.CATALOGUE[9:10]; "
    program += "import runpy; runpy.run_module('jaxbounds', run_name='__main__'); import jax; "
    program += "print(jax.config.jax_compilation_cache_dir)"
    plain = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", program, "mode-erm"],
        env=plain | home,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Mutual information" in run.stdout
    assert Path(run.stdout.splitlines()[-1]).is_relative_to(tmp_path)


def test_the_command_prints_the_table(monkeypatch, capsys):
    labels = ("Chain,", "Mutual", "Conditional mutual")
    rows = [row for row in _catalogue.CATALOGUE if row.label.startswith(labels)]
    monkeypatch.setattr(_catalogue, "CATALOGUE", rows)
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
    ax, marginal = drawn(jb.plot.prior, result), ordinary().weights @ ordinary().posterior
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], [*result.prior, *marginal])
    np.testing.assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), result.prior / marginal)
    image = drawn(jb.plot.coupling, result, level=1, scenario=2).images[0].get_array()
    np.testing.assert_allclose(image, result.couplings()[1, 2])
    np.testing.assert_allclose(drawn(jb.plot.history, result).lines[0].get_ydata(), result.history)
    lines = drawn(jb.plot.against_n, [3, 4], [table, table]).lines
    assert len(lines) == 5 and lines[0].get_ydata()[1] == result.value
    lines = drawn(jb.plot.against_n, [3, 4], [table, table], ratio=True).lines
    ratios = [line.get_ydata()[0] for line in lines]
    np.testing.assert_allclose(ratios, [*table.to_pandas()["ratio"], 1])
    bound, truth = drawn(jb.plot.against_n, [3, 4], [result, result]).lines
    assert (bound.get_ydata()[0], truth.get_ydata()[0]) == (result.value, table.truth["E gen"])
    line, _ = drawn(jb.plot.against_n, [3, 4], {"chain": [result, result]}, ratio=True).lines
    assert line.get_ydata()[0] == pytest.approx(ratios[0])
    with pytest.raises(ValueError, match="truth"):
        drawn(jb.plot.against_n, [3, 4], {"bare": [1, 2]}, ratio=True)
    (line,) = drawn(jb.plot.tails, [1, 2], {LABEL: [0.5, 0]}).lines
    assert list(line.get_ydata()) == [0.5, 0]
    assert plt.get_fignums() == open_figures


def test_two_rows_may_be_the_first_to_need_ott():
    program = """
import jax, jaxbounds as jb

class Traces(jb.Bound):
    inner: jb.Bound

    def init(self, problem):
        jax.eval_shape(self.inner, problem)
        return {}

    def __call__(self, problem, params):
        return problem.n

rows = [Traces(jb.Wasserstein()), Traces(jb.GeodesicChain(entropic=False))]
print(len(jb.compare(jb.examples.finite("mode-erm", 1), rows)))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True) == "2\n"
