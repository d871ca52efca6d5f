"""Finds the snippets and the commands in a page of Markdown."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

FENCE = re.compile(r"^( *)(`{3,}|~{3,})([^\n]*)\n(.*?)^ *\2 *$", re.MULTILINE | re.DOTALL)
SPAN = re.compile(r"`([^`]+)`")
PROGRAMS = (
    "c\\+\\+|cargo|cc|cmake|ctest|kvscope|make|mpirun|pip|pkg-config|pytest|python3?|salloc|sbatch|srun|ssh"
)
# A program's name alone is no command, but a script's is.
COMMAND = re.compile(rf"(\w+=\S+ )*(({PROGRAMS}|\./\S+) |scripts/\w|\.ci/run|target/\S*bin/)")


@dataclass(frozen=True)
class Snippet:
    line: int
    # A fenced block's language, or `inline` for a command in the text.
    kind: str
    text: str


def snippets(page: Path) -> list[Snippet]:
    """A page's blocks and commands, in order."""
    text, found = page.read_text(), []

    def line_of(match: re.Match[str]) -> int:
        return match.string.count("\n", 0, match.start()) + 1

    def take_block(match: re.Match[str]) -> str:
        body = re.sub(rf"(?m)^{match[1]}", "", match[4])
        found.append(Snippet(line_of(match), match[3].strip(), body))
        return "\n" * match[0].count("\n")

    prose = FENCE.sub(take_block, text)
    assert "```" not in prose, f"{page.name} has a block that is not closed"
    assert not re.search(r"\n\n(    |\t)", prose), f"{page.name} has a block that is indented, not fenced"
    for span in SPAN.finditer(prose):
        if COMMAND.match(words := " ".join(span[1].split())):
            found.append(Snippet(line_of(span), "inline", words))
    return sorted(found, key=lambda snippet: snippet.line)


def python_scripts(page: Path) -> list[str]:
    """A block that starts with a comment is a script for that command. Any other continues the last."""
    scripts: list[str] = []
    for code in (snippet.text for snippet in snippets(page) if snippet.kind == "python"):
        scripts.append(code if code.startswith("# ") else f"{scripts.pop()}\n{code}")
    return scripts


def save_script(script: str, directory: Path) -> list[str]:
    """Writes one of those under the name that its command gives it, and returns the command."""
    command = shlex.split(script.splitlines()[0].removeprefix("# "))
    (directory / command[-1]).write_text(script)
    return command
