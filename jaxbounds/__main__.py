"""`python -m jaxbounds`: tighten the bounds on a built-in problem and print the table."""

import argparse
from typing import Any

import jax
import platformdirs

from . import examples
from .examples import FINITE_NAMES
from .report import compare, listed_for
from .training import TrainingProblem

_OTHERS = {
    "gaussian-mean": examples.gaussian_mean,
    "circle": examples.circle,
    "stumps": examples.stumps,
    "langevin": examples.langevin,
}
_CACHE_BYTES = 2**28


def _keep_compiled_code() -> None:
    """Let later runs skip compiling. A cache folder that the user has given JAX is kept."""
    config: Any = jax.config
    if config.jax_compilation_cache_dir is None:
        config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxbounds"))
        config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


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
    rows = [row for row in listed_for(problem) if options.all or row.short]
    # Learning a twin's gains takes a third of the time, for a few percent.
    quick = isinstance(problem, TrainingProblem) and not options.all
    print(compare(problem, rows, steps=0 if quick else None))
    if more := len(listed_for(problem)) - len(rows):
        further = "learnt gains and one more bound" if quick else f"{more} more bounds"
        print(f"\nAdd --all for {further}, which takes longer.")


if __name__ == "__main__":
    _keep_compiled_code()
    main()
