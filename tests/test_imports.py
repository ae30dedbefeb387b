import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "noisy_det"
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
ALLOWED_IMPORTS = {"utils": set(), "ops": {"utils"}, "papers": {"utils"}, "data": {"utils"}}
ALLOWED_IMPORTS |= dict.fromkeys(("noise", "features", "audit"), frozenset({"utils", "data"}))
ALLOWED_IMPORTS["corrector"] = {"utils", "data", "ops", "features"}
ALLOWED_IMPORTS["plugins"] = set(ALLOWED_IMPORTS)
ALLOWED_IMPORTS["api"] = set(ALLOWED_IMPORTS)
ALLOWED_IMPORTS["demo"] = set(ALLOWED_IMPORTS)
ALLOWED_IMPORTS["cli"] = set(ALLOWED_IMPORTS)


def iter_imports(module):
    """Yield every module that a file imports, inside functions and for type checking too."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in FILES else base for alias in node.names)


def get_package_imports(subpackage):
    return {
        name for module in FILES if f"{module}.".startswith(f"noisy_det.{subpackage}.") for name in iter_imports(module)
    }


@pytest.mark.parametrize("subpackage", ALLOWED_IMPORTS)
def test_subpackages_import_only_lower_layers(subpackage):
    used = {name.split(".")[1] for name in get_package_imports(subpackage) if name.startswith("noisy_det.")}
    assert used <= {subpackage, *ALLOWED_IMPORTS[subpackage]}


def test_every_subpackage_has_a_layer():
    assert {module.split(".")[1] for module in FILES if "." in module} == set(ALLOWED_IMPORTS)


def test_no_import_cycles():
    graphlib.TopologicalSorter({module: set(iter_imports(module)) & set(FILES) for module in FILES}).prepare()


@pytest.mark.parametrize("subpackage", sorted(set(ALLOWED_IMPORTS) - {"plugins"}))
def test_only_plugins_import_openmmlab(subpackage):
    assert not {name.split(".")[0] for name in get_package_imports(subpackage)} & {
        "mmcv",
        "mmdet",
        "mmengine",
        "mmpretrain",
    }


@pytest.mark.parametrize("subpackage", ["data", "noise", "audit"])
def test_file_handling_does_not_import_torch(subpackage):
    assert "torch" not in {name.split(".")[0] for name in get_package_imports(subpackage)}


@pytest.mark.parametrize(("subpackage", "other"), [("detection", "classification"), ("classification", "detection")])
def test_plugins_are_independent(subpackage, other):
    assert not [
        name for name in get_package_imports(f"plugins.{subpackage}") if name.startswith(f"noisy_det.plugins.{other}")
    ]
