"""`python -m jaxbounds`: tighten the bounds on a built-in problem and print the table."""

import argparse
from typing import Any

import jax
import platformdirs

from . import examples
from .bounds import Bound, SelfNormalizedChain, Wasserstein
from .examples import FINITE_NAMES
from .optimize import tighten
from .report import compare, listed_for
from .training import MeasuredGap, TrainingProblem, WeightInformation

_OTHERS = {
    "gaussian-mean": examples.gaussian_mean,
    "circle": examples.circle,
    "stumps": examples.stumps,
    "langevin": examples.langevin,
    "network": examples.network,
}
_CACHE_BYTES = 2**28


def _keep_compiled_code() -> None:
    """Let later runs skip compiling. A cache folder that the user has given JAX is kept."""
    config: Any = jax.config
    if config.jax_compilation_cache_dir is None:
        config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxbounds"))
        config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _with_two_priors(problem: Any) -> dict[str, Bound]:
    """Transport, and the bounds on the weights under a fitted prior and under an isotropic one."""
    chain, information = SelfNormalizedChain(), WeightInformation()
    mean, covariance = tighten(chain, problem, steps=0).prior
    isotropic = mean, covariance.trace() / len(mean)
    return {
        "Measured gap": MeasuredGap(),
        "Chain, optimized prior": chain,
        "Wasserstein": Wasserstein(),
        "One level, isotropic prior": information.with_prior(isotropic),
    }


def main(arguments: list[str] | None = None) -> None:
    names = [*FINITE_NAMES, *_OTHERS]
    parser = argparse.ArgumentParser(
        prog="python -m jaxbounds",
        description="Tighten the bounds on a built-in problem, and print the table.",
        epilog="Compiled code is kept in your cache folder, up to 256 MB. To turn that off, set "
        "JAX_ENABLE_COMPILATION_CACHE=false.",
    )
    parser.add_argument(
        "example",
        nargs="?",
        default=names[0],
        choices=names,
        metavar="example",
        help=f"one of {', '.join(names)} (default: %(default)s)",
    )
    parser.add_argument("--n", type=int, help="the sample size, in place of the example's own")
    parser.add_argument(
        "--all",
        action="store_true",
        help="every bound that applies, not just the chain and the textbook bounds",
    )
    options = parser.parse_args(arguments)
    size = {} if options.n is None else {"n": options.n}
    if size and options.example == "circle":
        parser.error("the circle has no sample size")
    try:
        if options.example in FINITE_NAMES:
            problem = examples.finite(options.example, **size)
        else:
            problem = _OTHERS[options.example](**size)
    except (ValueError, ImportError) as error:
        parser.error(str(error))
    print(f"Tightening the bounds on {options.example}\n", flush=True)
    if options.example == "network" and not options.all:
        print(compare(problem, _with_two_priors(problem)))
        print("\nAdd --all for the bounds that train twins, which takes longer.")
        return
    rows = [row for row in listed_for(problem) if options.all or row.short]
    # Learning a twin's gains takes a third of the time, for a few percent.
    quick = isinstance(problem, TrainingProblem) and not options.all
    print(compare(problem, rows, steps=0 if quick else None))
    if more := len(listed_for(problem)) - len(rows):
        further = f"searched parameters and {more} more bounds" if quick else f"{more} more bounds"
        print(f"\nAdd --all for {further}, which takes longer.")


if __name__ == "__main__":
    _keep_compiled_code()
    main()
