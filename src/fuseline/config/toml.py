"""Parse TOML within limits. They are checked first, since the parser recurses and is quadratic in a key's parts."""

import re
from typing import Any

LONGEST = 1 << 20  # characters
_DEEPEST = 32
_LONGEST_WORD = 2048
_TEXT = re.compile(  # Strings and comments. One that is never closed matches too, so the time is linear.
    r'"""(?:[^"\\]+|\\.|"(?!""))*"{0,5}|"(?:[^"\\\n]+|\\.)*"?' r"|'{3}.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*", re.DOTALL
)


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError."""
    import tomllib

    if len(text) > LONGEST:
        raise ValueError(f"it exceeds the limit of {LONGEST:,} characters")
    structure, depth = _TEXT.sub(" ", text), 0
    for piece in re.findall(r"[\[\]{}]|[^\[\]{},=\n]+", structure):
        depth += (piece in "[{") - (piece in "]}")
        if depth + piece.count(".") > _DEEPEST:
            raise ValueError(f"it exceeds the limit of {_DEEPEST} levels of arrays, tables and dotted keys")
        if len(piece) > _LONGEST_WORD and len(piece.strip()) > _LONGEST_WORD:
            raise ValueError(f"it exceeds the limit of {_LONGEST_WORD:,} characters in a number or a key")
    return tomllib.loads(text)
