"""A stand-in for the LLM judge's server, on loopback."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "placeholder-4f1c9"
GOOD = (200, {}, '{"score": 1}')


def completion(content, finish_reason="stop"):
    """Returns the body of a chat completion."""
    return json.dumps({"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append((self.path, self.headers["Authorization"], body))
            status, headers, content = self.server.answer(body)
        if status is None:
            time.sleep(content)
            return
        data = content if isinstance(content, bytes) else completion(content)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(data)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class JudgeServer(ThreadingHTTPServer):
    """Gives its `replies` in turn, and then repeats the last. A test may replace `answer` instead.

    A reply is (status, headers, content), where bytes are the whole body. With None as the status, the server waits
    `content` seconds and hangs up.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock = threading.Lock()
        self.requests = []
        self.replies = [GOOD]
        self.settings = {"url": f"http://127.0.0.1:{self.server_port}/v1", "model": "m", "key_variable": "JUDGE_KEY"}

    def answer(self, body):
        return self.replies[min(len(self.requests), len(self.replies)) - 1]
