"""Reads `hf://` through the real client, from a server on the loopback interface."""

import http.server
import threading

import pytest
from huggingface_hub import constants

import jaxtransfer as jt
from jaxtransfer import cli
from jaxtransfer.models.loading import load_sources
from jaxtransfer.storage.locations import ZOO

URL = "hf://lab/agents/models/pong.safetensors"
FILES = {
    "/lab/agents/resolve/main/models/pong.safetensors": ZOO / "Pong.safetensors",
    "/lab/agents/resolve/v1/models/pong.safetensors": ZOO / "Gopher.safetensors",
}


class HubHandler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = FILES.get(self.path)
        self.send_response(200 if path else 404)
        self.send_header("X-Repo-Commit", ("b" if "/v1/" in self.path else "a") * 40)
        self.send_header("Content-Length", str(path.stat().st_size if path else 0))
        if path:
            self.send_header("ETag", f'"{path.stem}"')
        else:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.path in FILES:
            self.wfile.write(FILES[self.path].read_bytes())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def serve_hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        # The client has read its environment variables at import.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield
        server.shutdown()


def test_hub_model_loads_under_its_url():
    [model] = load_sources(URL, "Boxing")
    assert (model.name, model.hash) == (URL, jt.load_model("zoo:Pong").hash)
    assert jt.inspect(URL)["game"] == "Pong"
    assert jt.load_model(URL.replace("agents", "agents@v1")).game == "Gopher"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://lab/agents", "must be hf://ORG/REPO/FILE"),
        ("hf://lab/agents/missing.safetensors", "Cannot download hf://lab/agents/missing"),
        ("hf://lab/two words/model.safetensors", "Cannot download hf://lab/two words"),
    ],
)
def test_invalid_hub_url_is_an_input_error(url, message, capsys):
    assert cli.run(["evaluate", url]) == 2
    assert message in capsys.readouterr().err
