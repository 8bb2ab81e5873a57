"""A fingerprint of the shared layout in a tree like _native/.

It covers the tokens of every type and constant in layout/layout.h, and what layout_probe.c prints. So comments, spacing
and the way a function is written do not count, and neither does the machine. The names of fields do count, because
renaming two fields cannot be told from exchanging them.
"""

import hashlib
import re

from c_programs import CC, HERE, STRICT, attempt, run

COMMENT_OR_TEXT = re.compile(r"""/\*.*?\*/|//[^\n]*|("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')""", re.DOTALL)
DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
FUNCTION = re.compile(r"(?!(typedef|struct|union|enum|__attribute__)\b)[\w *]+\(")


def code_of(path):
    return COMMENT_OR_TEXT.sub(lambda found: found[1] or " ", path.read_text().replace("\\\n", ""))


def tokens(code):
    return re.findall(r"\w+|\S", code)


def statements(code):
    """Those at the top level, with one space between tokens."""
    current, depth = [], 0
    for token in tokens(code):
        current.append(token)
        depth += (token == "{") - (token == "}")
        if not depth and (token == ";" or (token == "}" and FUNCTION.match(" ".join(current)))):
            yield " ".join(current).replace(", }", "}")
            current = []


def declarations(header):
    """Everything but includes and functions, in an order that does not depend on the header's."""
    code = code_of(header)
    directives = [" ".join(tokens(line)) for line in DIRECTIVE.findall(code)]
    return sorted(
        [line for line in directives if not line.startswith("# include")]
        + [line for line in statements(DIRECTIVE.sub("", code)) if not FUNCTION.match(line)]
    )


def names_in(header):
    """The project's own types and constants that the header's declarations define or use."""
    return set(re.findall(r"\b(?:zl|ZL)_\w+", " ".join(declarations(header))))


def fingerprint(root, scratch):
    """The tree's ZL_LAYOUT_VERSION, and its fingerprint."""
    probe = scratch / "layout_probe"
    run(*CC, f"-I{root}", *STRICT, HERE / "layout_probe.c", *(root / "layout").glob("*.c"), "-o", probe)
    status, computed = attempt(probe)
    assert status == 0, computed
    described = "\n".join([*declarations(root / "layout/layout.h"), computed])
    return int(re.match(r"version=(\d+)", computed)[1]), hashlib.sha256(described.encode()).hexdigest()[:16]
