"""Follows the Dockerfile without a container engine: a new venv is the base image, and a folder its root."""

import json
import re
import shlex
import shutil
import subprocess
from fnmatch import fnmatch

from tests.deploy.support import ROOT, new_venv, outside_environment, succeed

CONTAINER_PATH = re.compile(r"(?<![\w./])/(?=(src|wheels|models|secrets|run/secrets)\b)")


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


class Image:
    def __init__(self, root, target):
        self.root, self.target = root, target
        self.bin = new_venv(root / "venv")
        self.env = outside_environment(self.bin) | {"PIP_COMPILE": "0"}  # bytecode would double the time
        self._built = set()
        self._build(target)

    def place(self, text):
        """Move the container's paths under the root."""
        return CONTAINER_PATH.sub(f"{self.root}/", text)

    def command(self, *arguments):
        return [self.place(word) for word in (*entrypoint(self.target), *arguments)]

    def run(self, *command):
        return subprocess.run(command, env=self.env, cwd=self.root, capture_output=True, text=True)

    def health(self, server):
        """The health check's exit status, asked of the port that this server was given."""
        usual = entrypoint(self.target)[entrypoint(self.target).index("--metrics-port") + 1]
        check = last("HEALTHCHECK", self.target).partition("CMD")[2]
        assert f"'127.0.0.1', {usual}" in check
        return self.run(*json.loads(check.replace(usual, server.metrics_address.split(":")[1]))).returncode

    def _build(self, stage):
        self._built.add(stage)
        folder = self.root
        for word, rest in stages()[stage]:
            if word == "WORKDIR":
                folder = self.root / self.place(rest)
                folder.mkdir(exist_ok=True)
            elif word == "ENV":
                pairs = shlex.split(self.place(rest))
                self.env |= dict(pair.replace("$PATH", self.env["PATH"]).split("=") for pair in pairs)
            elif word == "RUN":
                succeed("sh", "-c", self.place(rest), env=self.env, cwd=folder)
            elif word == "COPY" and rest.startswith("--from="):
                earlier, source, destination = rest.removeprefix("--from=").split()
                assert source == destination  # the stages share one root here
                if earlier not in self._built:
                    self._build(earlier)
            elif word == "COPY":
                *sources, destination = rest.split()
                for source in sources:
                    _copy(source, folder / self.place(destination))
            else:
                assert word in ("FROM", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "USER"), word


def _copy(source, destination):
    assert in_context(source), f".dockerignore hides {source}"
    if (ROOT / source).is_dir():
        shutil.copytree(ROOT / source, destination, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        destination.mkdir(exist_ok=True)
        shutil.copy(ROOT / source, destination)
