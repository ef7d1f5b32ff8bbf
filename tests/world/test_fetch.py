import hashlib
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from typer.testing import CliRunner

from tests.commands import refusal
from vlnse.base.errors import InputError
from vlnse.base.locks import locked
from vlnse.cli.commands.data import command
from vlnse.data.catalogue import PublicFile, Source, public_files
from vlnse.data.fetch import fetch

CONTENT = bytes(range(256)) * 40
SOURCE = Source("Things", "*", "owner/name", "commit", "data/{name}")
FILE = PublicFile("sub/f.json", len(CONTENT), f"sha256:{hashlib.sha256(CONTENT).hexdigest()}", SOURCE)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(start)
        content = server.files.get(self.path)
        if content is None or start >= len(content):
            return self.send_error(404 if content is None else 416)
        start = start if server.ranges else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start:][: server.hang_up_after])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files = {"/owner/name/commit/data/f.json": CONTENT}
        server.starts, server.ranges, server.hang_up_after = [], True, None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_download_resumes_within_a_run_and_across_runs(server, tmp_path):
    server.hang_up_after = 3000
    with pytest.raises(InputError, match=r"closed before the end.*resumes"):
        fetch(tmp_path, [FILE], server.url)
    assert not (tmp_path / FILE.target).exists()
    assert fetch(tmp_path, [FILE], server.url) == 1
    assert fetch(tmp_path, [FILE], server.url) == 0
    assert server.starts == [0, 3000, 6000, 9000]
    assert [path.read_bytes() for path in (tmp_path / "sub").iterdir()] == [CONTENT]


@pytest.mark.parametrize(
    ("kept", "ranges", "starts"),
    [(CONTENT[:100], False, [100]), (CONTENT, True, [len(CONTENT)]), (b"rubbish", True, [7, 0])],
    ids=["no ranges", "complete", "damaged"],
)
def test_whatever_an_earlier_run_left_ends_as_the_right_file(server, tmp_path, kept, ranges, starts):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/f.json.part").write_bytes(kept)
    server.ranges = ranges
    fetch(tmp_path, [FILE], server.url)
    assert ((tmp_path / FILE.target).read_bytes(), server.starts) == (CONTENT, starts)


@pytest.mark.parametrize(
    ("content", "message"), [(CONTENT[::-1], "wrong checksum"), (None, "404")], ids=range(2)
)
def test_a_wrong_or_absent_file_is_never_kept(server, tmp_path, content, message):
    server.files = dict.fromkeys(server.files, content)
    with pytest.raises(InputError, match=message):
        fetch(tmp_path, [FILE], server.url)
    assert not list((tmp_path / "sub").iterdir())


def test_an_edited_file_is_reported_and_left_alone(server, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / FILE.target).write_text("mine")
    with pytest.raises(InputError, match=r"left alone: sub/f\.json"):
        fetch(tmp_path, [FILE], server.url)
    assert (tmp_path / FILE.target).read_text() == "mine"


def test_a_git_blob_id_serves_as_a_checksum(tmp_path):
    file = FILE._replace(checksum="git:ce013625030ba8dba906f756967f9e9ca394464a")  # git's id for "hello\n"
    for content, right in [(b"hello\n", True), (b"hello", False)]:
        (tmp_path / "f").write_bytes(content)
        assert file.matches(tmp_path / "f") is right


def test_nothing_is_downloaded_until_the_terms_are_accepted(server, tmp_path):
    said = refusal("vlnse", "data", "fetch", tmp_path, "--mirror", server.url, stdin=subprocess.DEVNULL)
    assert "Matterport3D Terms of Use" in said
    assert "--accept-terms" in said
    assert server.starts == []


def test_the_real_files_match_the_catalogue(reference, server, tmp_path):
    files = public_files()
    at_hand = [file for file in files if (reference / "r2r" / file.target).exists()]
    assert {file.target for file in files} - {file.target for file in at_hand} <= {"FGR2R_train.json"}
    server.files = {file.url(""): (reference / "r2r" / file.target).read_bytes() for file in at_hand}
    assert fetch(tmp_path, at_hand, server.url) == len(at_hand) >= 97


def test_the_command_downloads_once_the_terms_are_accepted(server, tmp_path, monkeypatch):
    monkeypatch.setattr("vlnse.data.catalogue.public_files", lambda: [FILE])
    result = CliRunner().invoke(command, ["fetch", str(tmp_path), "--mirror", server.url, "--accept-terms"])
    assert result.exit_code == 0, result.output
    assert "Matterport3D Terms of Use" in result.output
    assert (tmp_path / FILE.target).read_bytes() == CONTENT


def test_a_fetched_folder_lists_its_buildings_for_mattersim(server, tmp_path):
    server.files = {"/owner/name/commit/data/a_b_connectivity.json": CONTENT}
    graph, listed = (
        FILE._replace(target="connectivity/a_b_connectivity.json"),
        tmp_path / "connectivity/scans.txt",
    )
    fetch(tmp_path, [graph], server.url)
    assert listed.read_text() == "a_b\n"
    listed.write_text("mine\n")
    fetch(tmp_path, [graph], server.url)
    assert listed.read_text() == "mine\n"


def test_two_fetches_never_share_a_folder(server, tmp_path):
    with locked(tmp_path), pytest.raises(InputError, match="Another process"):
        fetch(tmp_path, [FILE], server.url)
    assert server.starts == []
