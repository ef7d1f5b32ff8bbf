"""The Dockerfile and .dockerignore, read without building."""

import json
from fnmatch import fnmatch

from tests.deploy.support import ROOT


def stages():
    """By name: the stage's instructions, as (word, rest), after those of the stages that it is built on."""
    found = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            parent, _, name = rest.split()
            found[name] = list(found.get(parent, [(word, parent)]))
        elif word and not word.startswith("#"):
            found[name].append((word, rest))
    return found


def last(word, target="cpu"):
    return dict(stages()[target])[word]


def entrypoint(target="cpu"):
    return json.loads(last("ENTRYPOINT", target))


def in_context(path):
    """Whether .dockerignore lets this through. The last line that matches it, or a folder above it, wins."""
    parts, allowed = path.split("/"), True
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if any(fnmatch("/".join(parts[: end + 1]), line.removeprefix("!")) for end in range(len(parts))):
            allowed = line.startswith("!")
    return allowed
