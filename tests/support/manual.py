"""Finds the snippets and the commands in a page of Markdown, and checks the output that it shows."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .build import ROOT

TUTORIALS = sorted(ROOT.glob("docs/tutorial-*.md"))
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


def strict_script(script: str) -> str:
    """The script for bash, which then fails if any command does, even one in the background."""
    wait = 'wait() { for job in "${started[@]}"; do builtin wait "$job"; done; }'
    serve = 'until_it_serves() { coproc { exec "$@"; }; head -n 1 <&"$COPROC"; kill $!; builtin wait $!; }'
    return f"set -euo pipefail\n{wait}\n{serve}\n" + re.sub(r"(?m) &( *#.*)?$", " & started+=($!)", script)


def _shape(text: str) -> str:
    """The text without its spacing and its measurements."""
    return " ".join(re.sub(r"(?<![\w.])\d+(\.\d+)*( [kMG]?B\b)?", "0", text).split())


def check_session(session: str, shell: Callable[[str], str]) -> None:
    """Runs a console block. Each line that it shows must be printed, but for its measurements."""
    before, *commands = re.split(r"(?m)^\$ ", session)
    assert not before
    for command, *shown in map(str.splitlines, commands):
        printed = shell(command)
        missing = [line for line in shown if _shape(line) not in _shape(printed)]
        assert not missing, f"{missing} is not in:\n{printed}"
