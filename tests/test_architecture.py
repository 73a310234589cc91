"""The rules of docs/contributing.md that a program can check."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import subnetlap as sl

ROOT = Path(sl.__file__).parent.parent
MOST_PRIVATE_USES = 12  # most are of laplace-torch's own names, which its subclasses must fill


def parsed(folder):
    paths = sorted((ROOT / folder).rglob("*.py"))
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    return {
        name: ast.parse(path.read_text("utf-8")) for name, path in zip(names, paths, strict=True)
    }


PACKAGE = parsed("subnetlap")


def imports_of(module, tree):
    """Each thing that a module imports, anywhere in it, as (where from, its name)."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from ((source, alias.name) for alias in node.names)


def file_of(source, name):
    candidates = f"{source}.{name}", f"{source}.{name}.__init__", source, f"{source}.__init__"
    return next((module for module in candidates if module in PACKAGE), None)


def test_no_imports_go_in_a_circle():
    graph = {
        module: {file_of(*imported) for imported in imports_of(module, tree)} - {None}
        for module, tree in PACKAGE.items()
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(PACKAGE)


def test_every_module_class_and_imported_function_has_a_docstring():
    imported = {
        (file_of(source, name), name)
        for module, tree in PACKAGE.items()
        for source, name in imports_of(module, tree)
    }
    lacking = [
        (module, getattr(node, "name", ""))
        for module, tree in PACKAGE.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef)
        or (
            isinstance(node, ast.FunctionDef)
            and node in tree.body
            and (module, node.name) in imported
        )
        if not ast.get_docstring(node)
    ]
    assert lacking == []


def test_modules_leave_each_others_private_names_alone():
    uses = []
    for module, tree in PACKAGE.items():
        nodes = list(ast.walk(tree))
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
        defined |= {getattr(node, "id", None) or getattr(node, "attr", None) for node in stored}
        names = [name for source, name in imports_of(module, tree) if file_of(source, name)]
        for node in nodes:
            owner = ast.unparse(node.value) if isinstance(node, ast.Attribute) else "self"
            if owner not in ("self", "cls", "super()") and not module.endswith("torch_internals"):
                names.append(node.attr)
        allowed = defined | {"_replace", "_asdict", "_fields"}  # of named tuples
        uses += [(module, n) for n in names if n[0] == "_" and n[-1] != "_" and n not in allowed]
    assert len(uses) <= MOST_PRIVATE_USES, uses


def test_no_test_imports_another():
    importing = [
        (module, source)
        for module, tree in parsed("tests").items()
        for source, name in imports_of(module, tree)
        if source.startswith("tests") and (".test_" in source or name.startswith("test_"))
    ]
    assert importing == []
