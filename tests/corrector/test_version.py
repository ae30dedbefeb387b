import pytest

from noisy_det.corrector.version import compute_source_version, strip_documentation

SOURCE = '''"""Module."""

LIMIT = 3  # A comment.
"""Of the constant."""


def format_count(count):
    """Summary.

    Details.
    """
    parts = [
        "# text",
    ]
    return f"{count:>{LIMIT}} {parts}"
'''


def compute_version(directory, source):
    (directory / "module.py").write_text(source)
    return compute_source_version(directory, ["*.py"])


def test_stripped_source_is_plain_text():
    assert strip_documentation(SOURCE).split("\n") == [
        "LIMIT = 3",
        "def format_count(count):",
        "    parts = [",
        '        "# text",',
        "    ]",
        '    return f"{count:>{LIMIT}} {parts}"',
    ]


@pytest.mark.parametrize(
    ("old", "new"), [("A comment", "Another"), ("Details.", "More.\n\n    Lines."), ("\n", "\r\n")]
)
def test_version_ignores_documentation(tmp_path, old, new):
    assert compute_version(tmp_path, SOURCE) == compute_version(tmp_path, SOURCE.replace(old, new))


@pytest.mark.parametrize(("old", "new"), [("= 3", "= 4"), ("# text", "# other"), (":>", ":<")])
def test_version_changes_with_code(tmp_path, old, new):
    assert compute_version(tmp_path, SOURCE) != compute_version(tmp_path, SOURCE.replace(old, new))
