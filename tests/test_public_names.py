import ast
from pathlib import Path

import noisy_det


def test_dir_lists_public_names():
    assert set(dir(noisy_det)) == {*noisy_det.__all__, "__version__"}
    assert all(callable(getattr(noisy_det, name)) for name in noisy_det.__all__)


def test_editors_see_public_names():
    """Static analysis cannot follow ``__getattr__``, so each name also needs an import statement."""
    nodes = ast.walk(ast.parse(Path(noisy_det.__file__).read_text("utf-8")))
    imported = {alias.name for node in nodes if isinstance(node, ast.ImportFrom) and node.level for alias in node.names}
    assert imported == set(noisy_det.__all__)
