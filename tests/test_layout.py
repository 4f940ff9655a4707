"""Imports run one way, and a package offers the others only what its `__init__` lists."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import jaxbounds

ROOT = Path(jaxbounds.__file__).parent
# Each may import from those before it.
ORDER = """
    _core measures transport bounds optimize montecarlo descent fitting finite gaussian circle
    sampled training tails suprema concentration certificates pacbayes learners report plot
    examples __main__ __init__
""".split()  # noqa: SIM905


def imports(path):
    """Each (module, name) that a file imports. Lazy and typing imports count."""
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((module, alias.name) for alias in node.names)


def folder(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


def between_folders():
    for path in ROOT.rglob("*.py"):
        for module, name in imports(path):
            top, *parts = module.split(".")
            if top == "jaxbounds" and (parts or [name])[0] != folder(path):
                yield path, parts or [name], name if parts else None


def test_imports_run_one_way():
    found = [(folder(path), parts[0]) for path, parts, _ in between_folders()]
    assert {user for user, _ in found} >= set(ORDER[1:])
    assert {(a, b) for a, b in found if ORDER.index(b) > ORDER.index(a)} == set()


def test_no_package_reaches_past_anothers_init():
    def offered(parts):
        init = ROOT.joinpath(*parts, "__init__.py")
        private = any(part.startswith("_") for part in parts[1:])
        return set() if private or not init.exists() else {name for _, name in imports(init)}

    def is_file(parts):
        return len(parts) == 1 and (ROOT / f"{parts[0]}.py").exists()

    past = [
        (str(path.relative_to(ROOT)), ".".join(parts), name)
        for path, parts, name in between_folders()
        if name and (name.startswith("_") or not (is_file(parts) or name in offered(parts)))
    ]
    assert past == []


def test_no_files_import_each_other_in_a_circle():
    def name(path):
        return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)

    def needed(path):
        # `from . import a` needs the file a if there is one, and otherwise the folder's __init__.
        for module, part in imports(path):
            options = [
                f"{module}.{part}",
                f"{module}.{part}.__init__",
                f"{module}.__init__",
                module,
            ]
            yield from [x for x in options if x in files][:1]

    files = {name(path): path for path in ROOT.rglob("*.py")}
    graph = {key: set(needed(path)) for key, path in files.items()}
    assert "jaxbounds.plot" in graph["jaxbounds.__init__"]
    assert set(graph) <= set(graphlib.TopologicalSorter(graph).static_order())


def test_only_transport_touches_ott():
    users = {
        folder(path)
        for path in ROOT.rglob("*.py")
        if any(module.split(".")[0] == "ott" for module, _ in imports(path))
    }
    assert users == {"transport"}


def test_the_tests_mirror_the_package():
    packages = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    tested = {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}
    assert packages - {"examples"} <= tested <= packages


def test_only_tracing_touches_the_unstable_parts_of_jax():
    def unstable(path):
        names = [f"{module}.{name}" for module, name in imports(path)]
        nodes = ast.walk(ast.parse(path.read_text()))
        names += [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
        # An `isinstance` test for tracers is all that `jax.core` may be used for.
        allowed = {"jax.core", "jax.core.None", "jax.core.Tracer"}
        pattern = r"^jax\.(extend|_src|interpreters|core)\b|jaxpr|\.(eqns|primitive|aval)$"
        return [name for name in set(names) - allowed if re.search(pattern, name)]

    tracing = ROOT / "_core" / "tracing"
    found = {path: names for path in ROOT.rglob("*.py") if (names := unstable(path))}
    assert found and {path: x for path, x in found.items() if path.parent != tracing} == {}
