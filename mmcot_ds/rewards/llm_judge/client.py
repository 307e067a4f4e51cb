"""Sends one chat completion request to the LLM judge's server, and adapts to the fields that the server refuses."""

import contextlib
import json
import logging
import math
import os
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from mmcot_ds.config.rewards import JudgeConfig
from mmcot_ds.core.errors import InputError

logger = logging.getLogger(__name__)

MAX_REPLY_BYTES = 2 * 2**20
_RETRYABLE_CLIENT_STATUSES = (408, 409, 425, 429)  # Every status from 500 up is retried as well.
_ADVICE = {
    401: "; check the key in the variable that reward.judge.key_variable names",
    403: "; check that the key may use reward.judge.model",
    404: "; check reward.judge.url and reward.judge.model",
}
# The words by which a server's error may name each optional field.
_FIELD_NAMES = {
    "temperature": (b"temperature",),
    "max_tokens": (b"max_tokens",),
    "max_completion_tokens": (b"max_completion_tokens",),
    "response_format": (b"response_format", b"json_schema"),
}
_RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "verdict",
        "strict": True,
        "schema": {
            "type": "object",
            "properties": {"feedback": {"type": "string"}, "score": {"type": "number"}},
            "required": ["feedback", "score"],
            "additionalProperties": False,
        },
    },
}


class RequestError(Exception):
    """Says why a request gave no score.

    We write the message ourselves, because a server's or a library's error might contain the API key.
    """

    def __init__(self, cause: str, retryable: bool = True, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retryable = retryable
        self.retry_after = retry_after  # in seconds


class ChatClient:
    """A client for one model on an OpenAI-compatible server. Its coroutines must all run on one event loop."""

    def __init__(self, config: JudgeConfig) -> None:
        if config.url is None or config.model is None:
            raise InputError("The reward 'judge' needs reward.judge.url and reward.judge.model.")
        self.url = config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._config = config
        self._api_key = _read_api_key(config.key_variable)
        self._http: Any = None  # created by the first request
        fields = {
            "temperature": config.temperature,
            "max_tokens": config.max_tokens,
            "response_format": _RESPONSE_FORMAT if config.structured_output else None,
        }
        self._optional_fields: dict[str, Any] = {
            name: value for name, value in fields.items() if value is not None and name not in config.extra_body
        }
        # Once a request has succeeded, an error that names a field is about one sample, such as a very long one.
        self._fields_are_settled = False

    async def complete(self, messages: list[dict[str, Any]]) -> bytes:
        """Returns the body of the server's reply. Raises RequestError on failure."""
        while True:
            fields = self._optional_fields
            request = {"model": self._config.model, "messages": messages, **fields, **self._config.extra_body}
            status, retry_after, body = await self._post(request)
            if status == 200:
                self._fields_are_settled = True
                return body
            if status in (400, 422):
                if fields is self._optional_fields and not self._fields_are_settled:
                    self._replace_refused_field(body)
                if fields is not self._optional_fields:
                    continue
            raise RequestError(
                f"HTTP {status}{self._advice(status, body)}",
                retryable=status in _RETRYABLE_CLIENT_STATUSES or status >= 500,
                retry_after=_parse_retry_after(retry_after),
            )

    def mask_key(self, text: str) -> str:
        return text.replace(self._api_key, "[key]") if self._api_key else text

    async def close(self) -> None:
        if self._http is not None:
            await self._http.aclose()
            self._http = None

    async def _post(self, request: dict[str, Any]) -> tuple[int, str, bytes]:
        """Returns the reply's status, its Retry-After header and its body."""
        import httpx

        if self._http is None:
            headers = {"Content-Type": "application/json"}
            if self._api_key:
                headers["Authorization"] = f"Bearer {self._api_key}"
            # Waiting for a free connection is not the server's delay, so the pool has no time limit.
            timeout = httpx.Timeout(self._config.request_seconds, pool=None)
            self._http = httpx.AsyncClient(headers=headers, timeout=timeout)
        body = bytearray()
        try:
            # httpx's own `json` argument writes UTF-8, which fails for a prompt with a lone surrogate.
            async with self._http.stream("POST", self.url, content=json.dumps(request)) as response:
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise RequestError(f"its reply is longer than {MAX_REPLY_BYTES // 2**20} MiB")
        except httpx.InvalidURL:
            raise RequestError("reward.judge.url is not a valid address", retryable=False) from None
        except httpx.HTTPError as error:
            raise RequestError(type(error).__name__) from None
        return response.status_code, response.headers.get("Retry-After", ""), bytes(body)

    def _replace_refused_field(self, error_body: bytes) -> None:
        """Takes the first optional field that the error names out of later requests."""
        for name in self._optional_fields:
            if any(word in error_body for word in _FIELD_NAMES[name]):
                fields = dict(self._optional_fields)
                value = fields.pop(name)
                if name == "max_tokens":  # OpenAI's reasoning models know this field only by its newer name.
                    fields["max_completion_tokens"] = value
                else:
                    logger.warning("The LLM judge's server refuses the field '%s', so it is left out.", name)
                self._optional_fields = fields
                return

    def _advice(self, status: int, error_body: bytes) -> str:
        if status not in (400, 422):
            return _ADVICE.get(status, "")
        for name in self._config.extra_body:
            if name.encode(errors="replace") in error_body:
                return f"; the server's error names '{name}' of reward.judge.extra_body"
        return "; check reward.judge.model, and that the model can take the sample's length and images"


def _read_api_key(variable: str | None) -> str:
    """Returns the key in the environment variable, or "" if no variable is configured."""
    if not variable:
        return ""
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise InputError(
            "The environment variable that reward.judge.key_variable names is unset, or holds no key. "
            "Set it to the API key, which must be printable ASCII."
        )
    return key


def _parse_retry_after(header: str) -> float:
    """Returns the seconds that a Retry-After header asks for, as a number or as a date, or 0 if it holds neither."""
    with contextlib.suppress(ValueError):
        seconds = float(header)
        return seconds if math.isfinite(seconds) else 0.0
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    return 0.0
