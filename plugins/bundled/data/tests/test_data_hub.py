"""A dataset by its name, through the real `datasets` library, from a stand-in for the Hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from hub import COMMIT, Hub

FILES = {
    "README.md": b"---\nconfigs:\n- config_name: main\n  data_dir: main\n---\n",
    "main/train.jsonl": b'{"question": "1 + 1?", "answer": "#### 2"}\n{"question": "1 + 2?", "answer": "#### 3"}\n',
    "main/test.jsonl": b'{"question": "2 + 2?", "answer": "#### 4"}\n',
}
# The library would otherwise also ask two other hosts: for a Parquet export, and to count the download.
COMMANDS = """
import sys, datasets
from miles_core.cli.main import main
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
for name in sys.argv[1:]:
    print(main(["data", name]))
"""


class Datasets(Hub):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        api, files = path.removeprefix("/api/datasets/owner/sums"), path.removeprefix("/datasets/owner/sums/resolve/")
        if api == path == files:
            return self.reply(404, b"", "RepoNotFound")
        if api.startswith("/tree/"):
            folder = api.removeprefix(f"/tree/{COMMIT}").strip("/")
            entries = [{"type": "file", "path": name, "size": len(FILES[name]), "oid": COMMIT} for name in FILES]
            entries.append({"type": "directory", "path": "main", "oid": COMMIT})
            is_deep = "recursive=true" in self.path.lower()
            listed = [e for e in entries if os.path.dirname(e["path"]) == folder or (is_deep and not folder)]
            return self.reply(200, json.dumps(listed).encode()) if listed else self.reply(404, b"", "EntryNotFound")
        if api != path:
            return self.reply(200, json.dumps({"id": "owner/sums", "sha": COMMIT}).encode())
        name = files.partition("/")[2]
        return self.reply(200, FILES[name]) if name in FILES else self.reply(404, b"", "EntryNotFound")


@pytest.mark.integration
def test_a_dataset_is_read_by_its_name(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Datasets) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", COMMANDS, "owner/sums", "owner/sums:main:test", "owner/none"]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
        server.shutdown()
    printed = [json.loads(line) for line in result.stdout.splitlines()]
    labels_and_statuses = [each["label"] if isinstance(each, dict) else each for each in printed]
    assert labels_and_statuses == ["#### 2", "#### 3", 0, "#### 4", 0, 2], result.stderr
    assert "owner/none is no file, and cannot be read as a Hugging Face dataset" in result.stderr
