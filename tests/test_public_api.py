"""The public names and signatures are kept for good: `public_api.txt` may only gain lines.

A signature that gains an option gains a line, and its earlier line stays. Run this file to add the
lines that are missing.
"""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import numpy as np

import jaxbounds as jb

PINNED = Path(__file__).with_name("public_api.txt")
DOCS = Path(__file__).parents[1] / "docs"
# What only the library makes promises its attributes, not its constructor.
RECORDS = {"Certificate", "Comparison", "Estimate", "GapEstimates", "HoldOut", "Result"}
RECORDS |= {"BestPossible", "CorrelatedGaussian", "DrawnNetwork", "SampleDiameter", "TailBound"}


def exported(module=jb, prefix="jb"):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from exported(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


def signature(function):
    def bare(parameter):
        plain = parameter.default is parameter.empty or np.ndim(parameter.default) <= 1
        default = parameter.default if plain and " at 0x" not in repr(parameter.default) else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(p) for p in parameters if not re.match("self$|_", p.name)]))


def describe(name, value):
    if not inspect.isclass(value):
        return [name + signature(value)]
    made_by_users = value.__name__ not in RECORDS
    lines = [name + (signature(value.__init__) if made_by_users else "")]
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    own = [base for base in value.__mro__ if base.__module__.startswith("jaxbounds")]
    members = {field.name for field in fields}.union(*map(vars, own))
    members -= {f.name for f in fields if not (f.repr or f.name in (value.__doc__ or ""))}
    for member in sorted(m for m in members if not m.startswith("_")):
        found = getattr(value, member, None)
        lines.append(f"{name}.{member}" + (signature(found) if inspect.isroutine(found) else ""))
    return lines


def surface():
    return [line for name, value in exported() for line in describe(name, value)]


def parameters(line):
    """The positional and the other parameters of a line, with their defaults as text."""
    text = re.sub(r"<[^>]*>", "...", line[line.index("(") :])
    found = ast.parse(f"def f{text}: pass").body[0].args
    names = [x.arg for x in (*found.posonlyargs, *found.args)]
    defaults = [None] * (len(names) - len(found.defaults)) + found.defaults
    named = zip((x.arg for x in found.kwonlyargs), found.kw_defaults, strict=True)
    stars = {f"*{x.arg}": "" for x in (found.vararg, found.kwarg) if x}
    return (
        [(name, x and ast.unparse(x)) for name, x in zip(names, defaults, strict=True)],
        {name: x and ast.unparse(x) for name, x in named} | stars,
    )


def serves(now, pinned):
    """Whether every call that fits the pinned line fits the present one, with the same defaults."""
    if "(" not in now or "(" not in pinned:
        return now == pinned
    (new, new_named), (old, old_named) = parameters(now), parameters(pinned)
    after, before = dict(new) | new_named, dict(old) | old_named
    return (
        [name for name, _ in new[: len(old)]] == [name for name, _ in old]
        and all(name in after and x in (None, after[name]) for name, x in before.items())
        and all(x is not None for name, x in after.items() if name not in before)
    )


def test_every_pinned_name_and_call_is_kept():
    now = {line.partition("(")[0]: line for line in surface()}
    pinned = PINNED.read_text().splitlines()
    assert [x for x in pinned if not serves(now.get(x.partition("(")[0], ""), x)] == []


def test_a_change_to_a_signature_is_told_from_an_addition():
    assert serves("f(a, b=1, d=2, *, c=None, e=3)", "f(a, b=1, *, c=None)")
    for changed in ("f(a, b=2, *, c=0)", "f(b, a=1, *, c=0)", "f(a, b=1)", "f(a, b=1, *, c=0, d)"):
        assert not serves(changed, "f(a, b=1, *, c=0)")


def test_the_whole_public_surface_is_pinned():
    assert set(surface()) - set(PINNED.read_text().splitlines()) == set()


def test_every_public_name_has_a_running_example():
    assert [name for name, value in exported() if ">>>" not in (value.__doc__ or "")] == []


def test_the_reference_covers_every_public_module():
    documented = re.findall(r"automodule:: jaxbounds(\S*)", (DOCS / "api.md").read_text())
    assert {f"jb{name}" for name in documented} == {n.rpartition(".")[0] for n, _ in exported()}


def test_the_tests_that_the_manual_names_exist():
    pages = "".join(page.read_text() for page in DOCS.glob("*.md"))
    named = re.findall(r"([\w/]+\.py)::(\w+)", pages)
    assert named
    for path, test in named:
        assert f"def {test}(" in (PINNED.parent / path.removeprefix("tests/")).read_text()


if __name__ == "__main__":
    lines = {*PINNED.read_text().splitlines()}
    with PINNED.open("a") as file:
        file.writelines(f"{line}\n" for line in surface() if line not in lines)
