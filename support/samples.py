"""The code samples of a Markdown page."""

import re

BLOCK = re.compile(r"^(<!-- not run: .+ -->\n+)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)


def blocks(text, language):
    """The first line number and the code of each block that is to run."""
    matches = [match for match in BLOCK.finditer(text) if match[2] == language and not match[1]]
    return [(text.count("\n", 0, match.start(3)) + 1, match[3]) for match in matches]


def script(text):
    """The Python blocks, each on the lines that it has in the page, so that a traceback points to the right place."""
    code = ""
    for line, block in blocks(text, "python"):
        code += "\n" * (line - 1 - code.count("\n")) + block
    return code
