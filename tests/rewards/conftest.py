import threading

import pytest
from judge_server import KEY, JudgeServer

from mmcot_ds.rewards.llm_judge import judge


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(judge, "FIRST_WAIT_SECONDS", 0.05)
    with JudgeServer() as stand_in:
        threading.Thread(target=stand_in.serve_forever, args=(0.05,), daemon=True).start()
        yield stand_in
        stand_in.shutdown()
