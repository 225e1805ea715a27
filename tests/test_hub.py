"""Downloads, from a mirror on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FILES = ["config.json", "merges.txt", "model.safetensors", "pytorch_model.bin", "all_results.json", "onnx/config.json"]
DOWNLOAD = """
from verl_like.models.hub import downloaded
for weights in (False, True):
    folder = downloaded("org/model", weights)
    print(*sorted(path.name for path in folder.iterdir()))
"""


class Mirror(BaseHTTPRequestHandler):
    """It lists a model's files and serves those of its main branch, but knows no tree of a commit."""

    def do_GET(self):
        name = self.path.removeprefix("/org/model/resolve/main/")
        if self.path == "/api/models/org/model":
            listing = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "org/model", "sha": "a" * 40, "siblings": listing}).encode()
        elif name in FILES:
            body = name.encode()
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", "b" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def files_after_download(**environment):
    environment = os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | environment
    root = Path(__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", DOWNLOAD], env=environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_a_mirror_serves_what_is_needed_and_the_cache_then_serves_it_offline(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        places = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        try:
            without_weights, with_weights = files_after_download(**places, HF_HUB_OFFLINE="0")
        finally:
            server.shutdown()
    assert without_weights == "config.json merges.txt"
    assert with_weights == "config.json merges.txt model.safetensors"
    assert files_after_download(**places, HF_HUB_OFFLINE="1")[1] == with_weights
