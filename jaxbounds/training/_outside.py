"""The runs of a learner outside JAX, which joblib fits."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from .._core import Rows, shared, tracing
from ..fitting import Fit, check_fit, check_repeated, quietly
from ..montecarlo import in_blocks
from ._setup import OutsideSetup, Trial, TrialResult, find_faults

# The fits that each of joblib's workers gets between two looks at the progress bar.
_FITS = 16
# With several workers, at least so many runs are made twice.
_REPEATED = 8
# Up to so many entries of x, a prediction gains nothing from threads.
_SMALL = 2**20


class _FirstFit(Trial):
    swapped = False


class _AllLosses(_FirstFit):
    """It keeps each row's loss."""


class _TwinFits(Trial):
    """A fit, and one more for each swap."""


class OffsetFit(NamedTuple):
    fit: Fit
    # What is taken off each loss, so that float32 keeps the rest.
    origin: float


class FitSetup(OutsideSetup):
    """Its `learner` is an `Opaque` that holds an `OffsetFit`, and its law is the `Rows`."""

    single_trial: ClassVar = _FirstFit
    table_trial: ClassVar = _AllLosses

    def paired_trial(self, all_terms: bool) -> type[Trial]:
        return _TwinFits

    def origin(self, law: Any) -> float:
        return self.learner.value.origin

    def identity(self) -> Any:
        # Python code cannot be compared, so its runs are shared only within one public call.
        return shared((FitSetup, self.learner), object)

    def results(
        self, law: Any, trial: type[Trial], seed: Any, numbers: range, swaps: int, label: str
    ) -> Iterator[TrialResult]:
        import joblib

        fit, origin = self.learner.value
        workers = joblib.effective_n_jobs(None)  # pyright: ignore[reportArgumentType]
        size, repeated = _FITS * workers, numbers[: 1 if workers == 1 else max(_REPEATED, workers)]
        config = sys.modules["sklearn"].get_config() if "sklearn" in sys.modules else None
        settings = functools.partial(_with_settings, self.wide, config)
        # Joblib limits its own workers' threads.
        small = workers == 1 and len(law) * self.sizes.example <= _SMALL
        scoring = _one_blas_thread() if small else contextlib.nullcontext
        run = joblib.delayed(functools.partial(_run, settings, scoring, fit, origin, self.n))
        firsts = []

        def block(first: int, tick: Callable[[], None]) -> tuple[TrialResult, Any]:
            tick()
            found: Any = parallel(
                run(law, seed, number, swaps * trial.swapped) for number in numbers[first:][:size]
            )
            terms, losses, least, most = jax.tree.map(lambda *x: np.stack(x), *found)
            if not first:
                firsts.extend(losses[: len(repeated)])
            checks = self.checks(least, most, origin)
            terms |= {"losses": losses} if trial is _AllLosses else {}
            return TrialResult(terms, checks), find_faults(self.loss_range, checks, frozenset())

        def name(place: int) -> str:
            return f"run {numbers[place]}"

        # An estimator that uses joblib itself would close the workers, so this comes first.
        with settings(), joblib.parallel_config(n_jobs=1):
            shared((check_fit, self.learner), lambda: check_fit(fit, law, self.n))
        with quietly(), joblib.Parallel() as parallel:
            blocks = list(in_blocks(block, len(numbers), size, name=name, label=label))
            # This shows what the runs left behind, and what threads did to each other.
            again: Any = parallel(run(law, seed, number, 0) for number in repeated[::-1])
        for before, (_, after, *_) in zip(firsts, again[::-1], strict=True):
            check_repeated(before, after)
        return iter(blocks)


@contextlib.contextmanager
def _with_settings(wide: bool, config: dict | None) -> Iterator[None]:
    """The caller's JAX precision and scikit-learn settings, which joblib's workers lack."""
    with contextlib.ExitStack() as stack:
        if config is not None:
            import sklearn

            stack.enter_context(sklearn.config_context(**config))
        # The user's own JAX code runs at once, also if a caller is tracing this.
        with tracing.eval_context(), jax.enable_x64(wide), quietly():
            yield


def _one_blas_thread() -> Callable:
    """For predictions. The threads that one wakes would spin through the next fit, and slow it."""
    import threadpoolctl

    return functools.partial(threadpoolctl.ThreadpoolController().limit, limits=1, user_api="blas")


def _run(
    settings: Callable,
    scoring: Callable,
    fit: Fit,
    origin: float,
    n: int,
    rows: Rows,
    seed: np.ndarray,
    number: int,
    swaps: int,
) -> tuple:
    """One run's terms, its loss on each row, and the least and the greatest loss that it saw."""
    generator = np.random.default_rng([*seed.tolist(), number])
    own = int(generator.integers(2**31))
    chosen, others = np.split(generator.permutation(len(rows)), [n])
    fresh, places = generator.choice(others, swaps), generator.integers(n, size=swaps)

    def losses_after(chosen: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        sample = rows.take(chosen)
        model = fit.model(sample, own)
        with scoring():
            return fit.losses(model, sample, rows, wanted) - origin

    try:
        with settings():
            losses = losses_after(chosen, np.arange(len(rows)))
            # Many predictors drop the axis of a batch of one row.
            seen = [
                losses_after(np.where(np.arange(n) == place, row, chosen), np.r_[row, chosen[0]])[0]
                for place, row in zip(places, fresh, strict=True)
            ]
    except Exception as error:
        raise ValueError(f"run {number} fails in the learner or its loss: {error!r}") from error
    terms = {"training": losses[chosen].mean(), "test": losses[others].mean()}
    if swaps:
        terms["coupled"] = np.maximum(losses[fresh] - seen, 0).mean()
    return terms, losses, np.min(every := np.append(losses, seen)), np.max(every)
