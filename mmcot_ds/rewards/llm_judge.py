"""Implements the built-in reward `judge`, which asks a model on an OpenAI-compatible server to score each sample.

If the server fails, the sample gets no score. It never gets a score of 0, which would mark it as wrong.
"""

import asyncio
import contextlib
import json
import logging
import math
import os
import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import tenacity
from PIL import Image

from mmcot_ds.config.rewards import JudgeConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.images import data_url
from mmcot_ds.data.schemas import IMAGE_MARK
from mmcot_ds.rewards.builtin import text_of

logger = logging.getLogger(__name__)

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 60.0
_RETRYABLE_CLIENT_STATUSES = (408, 409, 425, 429)  # Every status from 500 up is retried as well.
_REPLY_FORMAT = (
    'Reply with one JSON object: {"feedback": "what is wrong, in a sentence or two", "score": a number from 0 to 1}.'
)

# The content of a chat message is either text or a list of typed parts.
_Content = str | list[dict[str, Any]]


class _RequestError(Exception):
    """Says why a request gave no score.

    We write the message ourselves, because a server's or a library's error might contain the API key.
    """

    def __init__(self, cause: str, retryable: bool = True, retry_after: float = 0.0) -> None:
        super().__init__(cause)
        self.retryable = retryable
        self.retry_after = retry_after  # in seconds


class LlmJudge:
    """An async reward with TRL's signature that sends one request for each sample, and retries failed requests."""

    def __init__(self, config: JudgeConfig) -> None:
        if config.url is None or config.model is None:
            raise InputError("The reward 'judge' needs reward.judge.url and reward.judge.model.")
        self._config = config
        self._url = config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._api_key = _read_api_key(config.key_variable)
        self._client: Any = None  # created by the first request
        self._logged_causes: set[str] = set()

    async def __call__(
        self,
        prompts: list[Any],
        completions: list[Any],
        prompt_images: list[list[Image.Image]],
        completion_images: list[list[Image.Image]],
        answer: list[Any] | None = None,
    ) -> list[dict[str, Any] | None]:
        """Returns a dict with the `score` and `feedback` for each sample, or None where the server gave no score."""
        answers = answer or [None] * len(prompts)
        samples = zip(prompts, completions, prompt_images, completion_images, answers, strict=True)
        questions = [self._question(*sample) for sample in samples]
        return await asyncio.gather(*map(self._score_with_retries, questions))

    def _question(
        self,
        prompt: Any,
        completion: Any,
        prompt_images: list[Image.Image],
        completion_images: list[Image.Image],
        answer: Any,
    ) -> _Content:
        """Returns the user message for one sample: the task, any reference answer, and the response."""
        parts = [_text_part(f"[Task]\n{_prompt_as_text(prompt)}")]
        if self._config.images:
            parts += map(_image_part, prompt_images)
        reference = "" if answer is None else f"\n\n[Reference answer]\n{answer}"
        parts.append(_text_part(f"{reference}\n\n[Response]\n"))

        # Each generated image goes where the completion's text has its mark.
        for index, text in enumerate(text_of(completion).split(IMAGE_MARK, len(completion_images))):
            parts.append(_text_part(text))
            if index < len(completion_images):
                parts.append(_image_part(completion_images[index]) if self._config.images else _text_part(IMAGE_MARK))

        # Servers for text-only models require the content to be one string.
        if all(part["type"] == "text" for part in parts):
            return "".join(part["text"] for part in parts)
        return [part for part in parts if part.get("text") != ""]

    async def _score_with_retries(self, question: _Content) -> dict[str, Any] | None:
        # An AsyncRetrying object keeps the state of the current call, so concurrent samples can't share one.
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, _RequestError) and error.retryable),
            stop=tenacity.stop_after_attempt(self._config.retries + 1),
            wait=_seconds_until_retry,
            reraise=True,
        )
        try:
            return await retrying(self._request_score, question)
        except _RequestError as error:
            self._warn_once(str(error))
            return None

    async def _request_score(self, question: _Content) -> dict[str, Any]:
        """Sends one request, and returns the score and feedback of the reply. Raises `_RequestError` on failure."""
        import httpx

        if self._client is None:
            headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
            # Waiting for a free connection is not the server's delay, so the pool has no time limit.
            timeout = httpx.Timeout(self._config.request_seconds, pool=None)
            self._client = httpx.AsyncClient(headers=headers, timeout=timeout)
        messages = [
            {"role": "system", "content": f"{self._config.instructions}\n{_REPLY_FORMAT}"},
            {"role": "user", "content": question},
        ]
        try:
            response = await self._client.post(self._url, json={"model": self._config.model, "messages": messages})
        except httpx.HTTPError as error:
            raise _RequestError(type(error).__name__) from None
        status = response.status_code
        if status != 200:
            raise _RequestError(
                f"HTTP {status}",
                retryable=status in _RETRYABLE_CLIENT_STATUSES or status >= 500,
                retry_after=_parse_retry_after(response.headers.get("Retry-After", "")),
            )
        with contextlib.suppress(ValueError, LookupError, TypeError):
            reply = _last_object_with_score(response.json()["choices"][0]["message"]["content"])
            score = float(reply["score"])
            if 0 <= score <= 1:
                return {"score": score, "feedback": self._feedback_of(reply)}
        raise _RequestError("its reply has no score from 0 to 1")

    def _feedback_of(self, reply: dict[str, Any]) -> str:
        """Returns the reply's feedback with the API key masked, because feedback is stored with the run."""
        feedback = reply.get("feedback")
        if not isinstance(feedback, str):
            return ""
        return feedback.replace(self._api_key, "[key]") if self._api_key else feedback

    def _warn_once(self, cause: str) -> None:
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            logger.warning(
                "The LLM judge failed (%s), so a sample has no score from it. Each cause is logged only once, and the "
                "metric `no_verdict` counts the samples that are left without a verdict.",
                cause,
            )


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


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _image_part(image: Image.Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def _prompt_as_text(prompt: Any) -> str:
    """Returns a text prompt unchanged, and a list of messages as lines of the form "role: content"."""
    if isinstance(prompt, str):
        return prompt
    lines = []
    for message in prompt:
        content = message["content"]
        if not isinstance(content, str):
            content = "".join(part.get("text") or IMAGE_MARK for part in content)
        lines.append(f"{message['role']}: {content}")
    return "\n".join(lines)


def _last_object_with_score(text: str) -> dict[str, Any]:
    """Returns the last top-level JSON object in the text that has a "score", or {} if there is none.

    Models wrap their JSON in prose or code fences, and may quote a score from the response before they give their own.
    """
    last_object: dict[str, Any] = {}
    parsed_until = 0
    for brace in re.finditer(r"\{", text):
        if brace.start() < parsed_until:
            continue
        with contextlib.suppress(ValueError):
            candidate, parsed_until = json.JSONDecoder().raw_decode(text, brace.start())
            if "score" in candidate:
                last_object = candidate
    return last_object


def _seconds_until_retry(state: tenacity.RetryCallState) -> float:
    """Returns the exponential back-off, or the server's Retry-After if that is longer."""
    backoff = tenacity.wait_exponential(multiplier=FIRST_WAIT_SECONDS, max=LONGEST_WAIT_SECONDS)
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, _RequestError)
    return max(backoff(state), error.retry_after)


def _parse_retry_after(header: str) -> float:
    """Returns the seconds that a Retry-After header asks for, as a number or as a date, or 0 if it holds neither."""
    with contextlib.suppress(ValueError):
        seconds = float(header)
        return seconds if math.isfinite(seconds) else 0.0
    with contextlib.suppress(ValueError, TypeError):
        return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    return 0.0
