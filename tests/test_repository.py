"""What the package says of itself is true."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def nodes(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            yield path, node


def distributions(requirements):
    return {re.sub(r"[-_.]", "-", re.match(r"[\w.-]+", line)[0]).lower() for line in requirements}


def test_every_import_is_declared_and_pinned():
    extras = PROJECT["optional-dependencies"]
    optional = [line for name in extras if name != "dev" for line in extras[name]]
    declared, imported = distributions(PROJECT["dependencies"] + optional), set()
    for _, node in nodes("src"):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.partition(".")[0])
    # Zstandard comes from `compression` in Python 3.14, and from a declared backport before it.
    imported -= {*sys.stdlib_module_names, "glassformer", "compression", "backports"}
    homes = packages_distributions()
    assert {name for name in imported if not distributions(homes[name]) & declared} == set()
    pins = re.findall(r"^\w.*", (ROOT / "constraints.txt").read_text(encoding="utf-8"), re.M)
    assert declared <= distributions(pins)


def test_the_licence():
    assert PROJECT["license"] == "MIT"
    assert PROJECT["authors"][0]["name"] in (ROOT / "LICENSE").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["transformer", "block", "attention", "layers", "positions"])
def test_the_models_core_is_a_textbook(name):
    """It has no gradient of its own, no branch on the device and no bit trick."""
    tree = ast.parse((ROOT / f"src/glassformer/model/{name}.py").read_text(encoding="utf-8"))
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert not used & {"autograd", "Function", "is_cuda", "is_cpu", "is_meta", "is_mps", "type"}
    assert not used & {"int16", "int32", "random_", "bitwise_and"}
    assert not any(isinstance(node, ast.LShift | ast.RShift) for node in ast.walk(tree))
