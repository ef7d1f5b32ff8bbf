"""Whatever downloads from the Hugging Face hub, against a broken one on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# The hub reads its address and the proxy once, so each case has a process. It would wait between attempts.
PROGRAM = """
import json, time
from vlnse.base.errors import InputError
from vlnse.members.vocabulary import load_tokenizer
from vlnse.pictures.torch_encoder import load_encoder
from vlnse.training.origins import read_origin

time.sleep = lambda seconds: None
for download in (
    lambda: load_tokenizer("word-pieces", "lab/model"),
    lambda: read_origin("lab/model", None),
    lambda: load_encoder("lab/model"),
):
    try:
        download()
    except InputError as error:
        print(json.dumps(str(error)))
"""


class BrokenHub(BaseHTTPRequestHandler):
    """As a proxy, it refuses. As the hub, it sends the start of each file."""

    def do_CONNECT(self):
        self.server.asked.append(self.path)
        self.send_error(403)

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {"X-Repo-Commit": "0" * 40, "ETag": '"1"', "Content-Length": 1000}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.server.asked.append(self.path)
        self.do_HEAD()
        self.wfile.write(b"[PAD]")

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    ("fault", "cause"), [("refusing proxy", "403 Forbidden"), ("cut download", "5 bytes")]
)
def test_a_failed_download_is_one_clear_error(tmp_path, fault, cause):
    with ThreadingHTTPServer(("127.0.0.1", 0), BrokenHub) as hub:
        hub.asked, address = [], f"127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_ENDPOINT": f"http://{address}"}
        if fault == "refusing proxy":
            env |= {"HF_ENDPOINT": f"https://{address}", "HTTPS_PROXY": f"http://{address}"}
        result = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)
        hub.shutdown()
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    errors = list(map(json.loads, result.stdout.splitlines()))
    assert len(errors) == 3 <= len(hub.asked)
    assert all("lab/model" in error and cause in error and "\n" not in error for error in errors)
