"""The manual's pages, read as GitHub renders them."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


class Block(NamedTuple):
    language: str
    text: str
    mark: str  # the HTML comment just above it, if there is one
    line: int

    @property
    def commands(self):
        """A shell block's, as the words of each. Quoted text is left out, and so are leading variables."""
        plain = re.sub(r"""\\\n|'[^']*'|"[^"]*"|(?<!\S)#.*""", "", self.text) if self.language == "sh" else ""
        parts = (re.sub(r"^(\s*\w+=\S*)*", "", part) for part in re.split(r"[\n;|]|&&", plain))
        return [part.split() for part in parts if part.strip()]


@dataclass
class Page:
    path: Path

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text(encoding="utf-8"))

    @property
    def _spans(self):
        return [span for token in self._tokens for span in token.children or ()]

    @property
    def blocks(self):
        def mark(token):
            found = token.type == "html_block" and re.fullmatch(r"\s*<!--(.*)-->\s*", token.content)
            return found[1].strip() if found else ""

        return [
            Block(token.info, token.content, mark(above), token.map[0] + 1)
            for above, token in pairwise(self._tokens)
            if token.type == "fence"
        ]

    @property
    def inline_code(self):
        return [span.content for span in self._spans if span.type == "code_inline"]

    @property
    def links(self):
        return [link for span in self._spans if (link := span.attrGet("href") or span.attrGet("src"))]

    @property
    def anchors(self):
        titles = (
            "".join(span.content for span in title.children)
            for opening, title in pairwise(self._tokens)
            if opening.type == "heading_open"
        )
        counts = Counter(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)
        return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


PAGES = [
    Page(path) for path in (ROOT / "README.md", ROOT / "client/README.md", *sorted(ROOT.glob("docs/*.md")))
]
