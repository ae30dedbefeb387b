"""A version number that is derived from source code, so that no change can leave it stale."""

import hashlib
import io
import tokenize
from collections.abc import Iterable
from functools import cache
from pathlib import Path

STATEMENT_BOUNDARIES = {tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT}


def compute_source_version(root: Path, patterns: Iterable[str]) -> int:
    """Return a 48-bit digest of the Python files that match the glob ``patterns``, without comments and docstrings."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(root).as_posix() for pattern in patterns for path in root.glob(pattern)):
        digest.update(f"{name}\0{strip_documentation((root / name).read_text('utf-8'))}\0".encode())
    return int.from_bytes(digest.digest()[:6], "big")


@cache
def strip_documentation(source: str) -> str:
    """Remove comments, statements that are only a string, and blank lines.

    The result is made of the source's own text, since tokens and syntax trees differ between Python versions.
    """
    lines = source.split("\n")
    tokens = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column]
        elif token.type != tokenize.NL:
            tokens.append(token)
    for index, token in enumerate(tokens):
        starts_statement = index == 0 or tokens[index - 1].type in STATEMENT_BOUNDARIES
        is_docstring = token.type == tokenize.STRING and token.string[0] in "\"'" and starts_statement
        if is_docstring and tokens[index + 1].type == tokenize.NEWLINE:
            for row in range(token.start[0] - 1, token.end[0]):
                lines[row] = ""
    return "\n".join(line.rstrip() for line in lines if line.strip())
