"""Checks the fenced blocks and the relative links of Markdown pages.

C and C++ blocks are compiled as the body of a function, unless they have a `main`. The names that they take
from the reader's own program are declared in context.h and context.hpp.

usage: check.py KVLOFT_PREFIX LLAMA_PREFIX PAGE...
"""

import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PREFIX, LLAMA, *PAGES = map(Path, sys.argv[1:])
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
NOT_CODE = {"", "text", "json", "mermaid"}


@dataclass
class Snippet:
    page: Path
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.page}:{self.line}"


@cache
def parse(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text())


def faults_of(command: list[str | Path], source: str = "") -> Iterator[str]:
    result = subprocess.run(
        command, check=False, input=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode:
        yield result.stdout


def compile_all(snippets: list[Snippet], compiler: list[str], context: str, body: str) -> Iterator[str]:
    includes = [f"-I{directory}" for directory in (HERE, PREFIX / "include", LLAMA / "include")]
    command: list[str | Path] = [*compiler, *WARNINGS, *includes, "-fsyntax-only", "-"]
    together = f'#include "{context}"\n'
    for number, snippet in enumerate(snippets):
        code = f'#line {snippet.line} "{snippet.page}"\n{snippet.code}'
        if re.search(r"\bint main\(", code):
            yield from faults_of(command, code)
            continue
        include = re.compile(r"^#include.*", re.MULTILINE)
        together += "".join(f"{line}\n" for line in include.findall(code))
        page = re.sub(r"\W", "_", snippet.page.name.lower())
        together += body.format(page=page, number=number, code=include.sub("", code))
    yield from faults_of(command, together)


def check_c(snippets: list[Snippet]) -> Iterator[str]:
    body = "void snippet_{number}(void) {{\n{code}}}\n"
    return compile_all(snippets, ["cc", "-xc", "-std=c11"], "context.h", body)


def check_cpp(snippets: list[Snippet]) -> Iterator[str]:
    body = "namespace {page} {{ void snippet_{number}() {{\n{code}}} }}\n"
    return compile_all(snippets, ["c++", "-xc++", "-std=c++17"], "context.hpp", body)


def check_cmake(snippets: list[Snippet]) -> Iterator[str]:
    head = "cmake_minimum_required(VERSION 3.20)\nproject(engine CXX)\nadd_executable(engine engine.cpp)\n"
    options = [f"-DCMAKE_PREFIX_PATH={PREFIX};{LLAMA}", f"-DFETCHCONTENT_SOURCE_DIR_KVLOFT={ROOT}"]
    for snippet in snippets:
        with tempfile.TemporaryDirectory() as project:
            Path(project, "engine.cpp").touch()
            Path(project, "CMakeLists.txt").write_text(head + snippet.code)
            for fault in faults_of(["cmake", "-S", project, "-B", Path(project, "build"), *options]):
                yield f"{snippet}: {fault}"


def tool_faults(words: list[str]) -> Iterator[str]:
    """The tool parses what comes before --help, and then runs nothing."""
    return faults_of([PREFIX / "bin/kvloft", *words, "--help"])


def check_shell(snippets: list[Snippet]) -> Iterator[str]:
    for snippet in snippets:
        # The flags that pkg-config prints are meant to be split.
        faults = list(faults_of(["shellcheck", "--shell=bash", "--exclude=SC2046", "-"], snippet.code))
        for line in snippet.code.replace("\\\n", " ").splitlines():
            words = shlex.split(re.split(r"\s[<>|]", line)[0], comments=True)
            if words[:1] == ["kvloft"]:
                faults += tool_faults(words[1:])
            elif words and words[0].startswith(("scripts/", "tests/")) and not (ROOT / words[0]).is_file():
                faults.append(f"there is no {words[0]}")
        yield from (f"{snippet}: {fault}" for fault in faults)


CHECKS: dict[str, Callable[[list[Snippet]], Iterator[str]]] = {
    "c": check_c,
    "cpp": check_cpp,
    "cmake": check_cmake,
    "sh": check_shell,
}


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    found: set[str] = set()
    for token, heading in pairwise(parse(page)):
        if token.type == "heading_open":
            text = "".join(child.content for child in heading.children or [])
            plain = anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            repeats = 0
            while anchor in found:
                repeats += 1
                anchor = f"{plain}-{repeats}"
            found.add(anchor)
    return found


def link_faults(page: Path) -> Iterator[str]:
    for child in (child for token in parse(page) for child in token.children or []):
        link = urlsplit(str(child.attrs.get("href") or child.attrs.get("src") or ""))
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists():
            yield f"{page}: there is no {link.path}"
        elif link.fragment and target.suffix == ".md" and unquote(link.fragment) not in anchors(target):
            yield f"{page}: {target} has no heading #{link.fragment}"


def all_faults() -> Iterator[str]:
    snippets: dict[str, list[Snippet]] = {}
    for page in PAGES:
        yield from link_faults(page)
        for token in parse(page):
            if token.type == "fence" and token.map and token.info not in NOT_CODE:
                snippets.setdefault(token.info, []).append(Snippet(page, token.map[0] + 2, token.content))
    for language, some in snippets.items():
        print(f"{language}: {len(some)} snippet(s)")
        if language in CHECKS:
            yield from CHECKS[language](some)
        else:
            yield f"{some[0]}: nothing checks {language!r}; the languages are {sorted({*CHECKS, *NOT_CODE})}"


if __name__ == "__main__":
    sys.exit("\n".join(all_faults()) or 0)
