"""Every link, file, command and option that the manual names exists."""

import re
import subprocess
import sys
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

from tests.commands import command_line
from tests.manual.pages import PAGES, ROOT, Page

PROGRAMS = ("vlnse", "vlnse-export", "vlnse-server", "vlnse-client")
TOOLS = ("benchmarks", "study")  # run with `python -m`
# Options of other programs that the text mentions. Those with an underscore are the authors' too.
FOREIGN = {"--check", "--fusion", "--gpus", "--stop-timeout"}

pytestmark = pytest.mark.parametrize("page", PAGES, ids=str)


@cache
def usage(*command):
    """The options and the subcommands that its help lists."""
    line = [sys.executable, "-m", *command] if command[0] in TOOLS else command_line(*command)
    text = subprocess.run([*line, "--help"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    options = re.findall(r"(?:^  (?:-\w, )?| / )(--[\w-]+)", text, re.MULTILINE)
    by_typer = re.findall(r"^  ([\w-]+)", text.partition("\nCommands:")[2], re.MULTILINE)
    by_argparse = re.findall(r"^    ([a-z][\w-]*)  ", text, re.MULTILINE)
    return set(options), by_typer or by_argparse


def options_below(*command):
    options, subcommands = usage(*command)
    return options.union(*(options_below(*command, name) for name in subcommands))


def options_in(words):
    return {found[0] for word in words if (found := re.match(r"--\w[\w-]*", word))}


def faults_of(words, programs):
    """Of a command line that runs one of the programs, perhaps through `python -m` or torchrun."""
    if words[0] in ("python", "torchrun") and "-m" in words:
        words = [word for word in words[words.index("-m") + 1 :] if word != "--"]
    if words[0] not in programs:
        return []
    command, rest = words[:1], words[1:]
    while rest and usage(*command)[1] and re.fullmatch(r"[a-z][\w-]*", rest[0]):
        if rest[0] not in usage(*command)[1]:
            return [" ".join([*command, rest[0]])]
        command.append(rest.pop(0))
    return [" ".join([*command, option]) for option in options_in(rest) - usage(*command)[0]]


def command_lines(page):
    lines = [code.split() for code in page.inline_code]
    return [words for words in lines + [each for block in page.blocks for each in block.commands] if words]


def test_links_and_anchors_resolve(page):
    def resolves(link):
        target = page.path.parent / unquote(link.path) if link.path else page.path
        return target.exists() and (not link.fragment or unquote(link.fragment) in Page(target).anchors)

    assert [link for link in page.links if not urlsplit(link).scheme and not resolves(urlsplit(link))] == []


def test_source_files_and_make_targets_exist(page):
    files = [code for code in page.inline_code if re.fullmatch(r"[\w/]+/\w+\.(py|proto)", code)]
    assert [name for name in files if not (ROOT / name).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {words[1] for words in command_lines(page) if words[0] == "make" and words[1:]} <= set(targets)


@pytest.mark.parametrize("programs", [PROGRAMS, pytest.param(TOOLS, marks=pytest.mark.slow)], ids=" ".join)
def test_commands_have_the_options_that_they_are_given(page, programs):
    assert [fault for words in command_lines(page) for fault in faults_of(words, programs)] == []


def test_an_option_on_its_own_belongs_to_some_command(page):
    named = {each for code in page.inline_code if code.startswith("--") for each in options_in(code.split())}
    unknown = {each for each in named - FOREIGN if "_" not in each}.difference(*map(options_below, PROGRAMS))
    # The tools take seconds to start, so their options are looked up in their source.
    source = "".join(path.read_text() for tool in TOOLS for path in (ROOT / tool).glob("*.py"))
    assert [
        each for each in unknown if not re.search(rf'"{each}"|\b{each[2:].replace("-", "_")}: ', source)
    ] == []
