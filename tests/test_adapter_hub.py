"""An adapter and its base model by their names, from a stand-in for the Hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from gradients import make_adapter
from hub import COMMIT, Hub
from runs import Run, as_words
from test_adapter_folders import assert_first_sampled_from, edit


@pytest.mark.integration
def test_an_adapter_is_trained_on_by_its_name(settings, model, tmp_path):
    start, folders = make_adapter(model, tmp_path / "adapter"), {"base": model, "adapter": tmp_path / "adapter"}
    edit(folders["adapter"], base_model_name_or_path="owner/base")

    class Models(Hub):
        def do_GET(self):
            name, _, rest = urlsplit(self.path).path.partition("/owner/")[2].partition("/")
            files = {file.name: file.read_bytes() for file in folders[name].iterdir()}
            if rest.startswith("resolve/"):
                body = files.get(rest.split("/", 2)[2])
                return self.reply(200, body) if body else self.reply(404, b"", "EntryNotFound")
            if rest.startswith("tree/"):
                tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": COMMIT} for file in files]
                return self.reply(200, json.dumps(tree if rest.count("/") == 1 else []).encode())
            return self.reply(200, json.dumps({"id": f"owner/{name}", "sha": COMMIT}).encode())

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Models) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        words = as_words(settings | {"model.path": "owner/adapter", "run.save": "run", "train.steps": 1})
        command = [sys.executable, "-m", "miles_core", "train", *words]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
        server.shutdown()
    assert result.returncode == 0, result.stderr
    assert_first_sampled_from(Run(tmp_path / "run"), start)
