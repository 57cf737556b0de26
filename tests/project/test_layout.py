"""The tests are arranged as docs/architecture.md says."""

import ast

from helpers import ROOT

TESTS = ROOT / "tests"


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_file_imports_a_test():
    tests = {path.stem for path in TESTS.rglob("test_*.py")} | {"conftest"}
    for path in TESTS.rglob("*.py"):
        for module in imported_modules(path):
            assert tests.isdisjoint(module.split(".")), f"{path}: move {module} to tests/helpers."


def test_each_test_is_in_the_folder_of_a_package_and_all_else_is_a_helper():
    for path in TESTS.rglob("*.py"):
        folder = path.parent.relative_to(TESTS)
        if path.name.startswith("test_"):
            is_package = (ROOT / "src/surefoot" / folder / "__init__.py").exists()
            assert folder.parts, f"Move {path} into the folder of the package that it tests."
            assert is_package or folder.name == "project", f"No package matches {path}."
        else:
            assert folder.name == "helpers" or path.name == "conftest.py", path
