"""wandb's online mode, against a stand-in server on loopback. No test here reads or writes the user's own login."""

import gzip
import json
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import wandb
from helpers import metrics_of, run_training

from mmcot_ds import InputError, load_config, train
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.artifacts.wandb_run import wandb_mode
from mmcot_ds.config.run import TrackingConfig

pytestmark = pytest.mark.ranks

KEY = "0" * 40


class StandIn(BaseHTTPRequestHandler):
    """Answers as much of wandb's protocol as a run needs, and records the runs and the rows that it is sent."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        answer = {}
        status = self.server.status
        if self.path.endswith("/file_stream"):
            lines = json.loads(body).get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.history += map(json.loads, lines)
            status = self.server.upload_status
        elif self.path == "/graphql":
            answer = self._answer_query(json.loads(body))
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _answer_query(self, request):
        if "createArtifact(" in request["query"] or "createRunFiles(" in request["query"]:
            return {"errors": [{"message": "This server stores no files."}]}
        if "upsertBucket(" not in request["query"]:
            return {"data": {"viewer": {"id": "1", "entity": "someone", "username": "someone"}, "project": None}}
        run = request["variables"]
        self.server.runs.append(run)
        project = {"id": "1", "name": run.get("project"), "entity": {"id": "1", "name": run.get("entity") or "someone"}}
        bucket = {"id": "1", "name": run.get("name"), "project": project}
        return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Points wandb at a stand-in server, with an empty home folder and no login."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    server.status = 200
    server.upload_status = 200
    server.runs = []
    server.history = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_CONFIG", "XDG_DATA"))]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("NETRC", str(tmp_path / "home" / "netrc"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    yield server
    wandb.teardown()
    server.shutdown()
    server.server_close()


def log_in():
    """Logs in as `wandb login` does, and then forgets everything that was not written to disk."""
    assert wandb.login(key=KEY, verify=False)
    wandb.teardown()


def test_a_login_is_found_and_never_waited_for(server, monkeypatch):
    assert wandb_mode(TrackingConfig()) == "offline"
    with pytest.raises(InputError, match="wandb login"):
        wandb_mode(TrackingConfig(wandb="online"))
    log_in()
    assert wandb_mode(TrackingConfig()) == "online"
    wandb.teardown()
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert wandb_mode(TrackingConfig()) == "offline"
    assert wandb_mode(TrackingConfig(wandb="online")) == "online"
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert wandb_mode(TrackingConfig()) == "disabled"


def test_a_login_is_found_under_a_host_that_only_wandbs_own_settings_name(server, monkeypatch):
    url = os.environ["WANDB_BASE_URL"]
    assert wandb.login(key=KEY, host=url, verify=False)
    wandb.teardown()
    monkeypatch.delenv("WANDB_BASE_URL")
    assert wandb.setup().settings.base_url == url
    assert wandb_mode(TrackingConfig()) == "online"


def test_the_environment_names_the_run_unless_a_setting_does(server, configure, tmp_path, monkeypatch):
    def start(config):
        server.runs.clear()
        run_training(config)
        return [server.runs[0].get(key) for key in ("project", "entity", "displayName", "name")]

    log_in()
    first = start(configure(tracking__wandb="auto"))
    assert first == ["mmcot-ds", None, "run", RunDirectory(tmp_path / "run").record()["id"]]
    assert [row["loss"] for row in server.history] == [row["loss"] for row in metrics_of(tmp_path / "run")]

    for name, value in {"PROJECT": "p", "ENTITY": "e", "NAME": "n", "RUN_ID": "i", "TAGS": "a,b"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    again = partial(load_config, tmp_path / "run" / "config.yaml")
    assert start(again({"run.output_dir": tmp_path / "second"})) == ["p", "e", "n", "i"]
    assert server.runs[0]["tags"] == ["a", "b"]
    settings = {"run.output_dir": tmp_path / "third", "tracking.project": "mmcot-ds", "tracking.name": "mine"}
    assert start(again(settings)) == ["mmcot-ds", "e", "mine", "i"]


def test_a_server_that_refuses_the_key_leaves_an_offline_run(server, configure, tmp_path):
    log_in()
    server.status = 401
    assert "wandb could not start in the mode 'online'" in run_training(configure(tracking__wandb="online"))
    assert (tmp_path / "run" / "COMPLETE").exists()
    assert len(list((tmp_path / "run").glob("wandb/offline-run-*/*.wandb"))) == 1


def train_with_a_service_that_fails_to_end(fault, config):
    """Freezes this rank's wandb service just before it is asked to end. If it "dies", it is killed a little later."""
    teardown = wandb.teardown
    frozen = []

    def freeze_and_tear_down():
        [service] = [child for child in psutil.Process().children() if child.name() == "wandb-core"]
        service.suspend()
        frozen.append(service)
        if fault == "dies":
            threading.Timer(0.5, service.kill).start()
        teardown()

    wandb.teardown = freeze_and_tear_down
    try:
        train(config)
    finally:
        for service in frozen:
            with suppress(psutil.NoSuchProcess):
                service.kill()
    assert len(frozen) == 1


@pytest.mark.parametrize("fault", ["hangs", "dies"])
def test_a_service_that_fails_to_end_after_a_refused_key_leaves_an_offline_run(server, configure, tmp_path, fault):
    log_in()
    server.status = 401
    run_training(configure(tracking__wandb="online"), action=partial(train_with_a_service_that_fails_to_end, fault))
    assert (tmp_path / "run" / "COMPLETE").exists()
    assert len(list((tmp_path / "run").glob("wandb/offline-run-*/*.wandb"))) == 1


def test_a_server_that_takes_no_data_does_not_keep_the_job_from_ending(server, configure, tmp_path, monkeypatch):
    log_in()
    server.upload_status = 503
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    assert "Timed out finishing" in run_training(configure(tracking__wandb="online"))
    assert (tmp_path / "run" / "COMPLETE").exists()


def train_with_broken_wandb(broken, config):
    def fail(*_, **__):
        raise BrokenPipeError("wandb's service has died")

    setattr(wandb if broken == "init" else wandb.Run, broken, fail)
    train(config)


@pytest.mark.parametrize(("broken", "action"), [("init", "start"), ("log", "log metrics"), ("finish", "finish")])
def test_a_fault_in_wandb_gives_one_warning_and_training_goes_on(server, configure, tmp_path, broken, action):
    log = run_training(configure(tracking__wandb="offline"), action=partial(train_with_broken_wandb, broken))
    assert log.count(f"wandb could not {action}") == 1
    assert len(metrics_of(tmp_path / "run")) == 2
    assert (tmp_path / "run" / "COMPLETE").exists()
