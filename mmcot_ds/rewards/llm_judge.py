"""A model as the judge, behind an OpenAI-compatible endpoint. A failure gives no verdict, never a wrong one."""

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

from PIL import Image

from mmcot_ds.config.schema import JudgeConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.core.images import data_url
from mmcot_ds.data.schemas import IMAGE_MARK
from mmcot_ds.rewards.builtin import text_of

logger = logging.getLogger(__name__)

_REPLY = (
    'Reply with one JSON object: {"feedback": "what is wrong, in a sentence or two", "score": a number from 0 to 1}.'
)
_TRANSIENT = (408, 409, 425, 429)  # and every status from 500
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 1.0, 60.0


class _Failure(Exception):
    """Its text is ours: a server's, or a library's, might quote the key."""

    def __init__(self, cause: str, transient: bool = True, wait: float = 0.0) -> None:
        super().__init__(cause)
        self.transient, self.wait = transient, wait


class LlmJudge:
    def __init__(self, config: JudgeConfig) -> None:
        if config.url is None or config.model is None:
            raise InputError("The reward 'judge' needs reward.judge.url and reward.judge.model.")
        self._config, self._url = config, config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key = os.environ.get(config.key_variable, "").strip() if config.key_variable else ""
        if config.key_variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise InputError("The environment variable that reward.judge.key_variable names is unset, or holds no key.")
        self._client: Any = None
        self._reported: set[str] = set()

    async def __call__(
        self,
        prompts: list[Any],
        completions: list[Any],
        prompt_images: list[list[Image.Image]],
        completion_images: list[list[Image.Image]],
        answer: list[Any] | None = None,
    ) -> list[dict[str, Any] | None]:
        samples = zip(
            prompts, completions, prompt_images, completion_images, answer or [None] * len(prompts), strict=True
        )
        return await asyncio.gather(*(self._verdict(self._question(*sample)) for sample in samples))

    def _question(
        self, prompt: Any, completion: Any, shown: list[Image.Image], drawn: list[Image.Image], answer: Any
    ) -> Any:
        def pictures(images: list[Image.Image]) -> list[dict[str, Any]]:
            return [{"type": "image_url", "image_url": {"url": data_url(i)}} for i in images if self._config.images]

        def text(content: str) -> dict[str, Any]:
            return {"type": "text", "text": content}

        reference = "" if answer is None else f"\n\n[Reference answer]\n{answer}"
        parts = [text(f"[Task]\n{_as_text(prompt)}"), *pictures(shown), text(f"{reference}\n\n[Response]\n")]
        for number, piece in enumerate(
            text_of(completion).split(IMAGE_MARK, len(drawn)) if drawn else [text_of(completion)]
        ):
            parts += [
                text(piece),
                *(pictures(drawn[number : number + 1]) or [text(IMAGE_MARK)] * (number < len(drawn))),
            ]
        if all(part["type"] == "text" for part in parts):  # which servers for text models require
            return "".join(part["text"] for part in parts)
        return [part for part in parts if part.get("text") != ""]

    async def _verdict(self, question: Any) -> dict[str, Any] | None:
        for attempt in range(self._config.retries + 1):
            try:
                return await self._ask(question)
            except _Failure as failure:
                cause = str(failure)
                if not failure.transient or attempt == self._config.retries:
                    break
                await asyncio.sleep(max(failure.wait, min(FIRST_WAIT_SECONDS * 2**attempt, LONGEST_WAIT_SECONDS)))
        if cause not in self._reported:
            self._reported.add(cause)
            logger.warning(
                "The judge failed (%s), which leaves a sample without a verdict. `no_verdict` counts them.", cause
            )
        return None

    async def _ask(self, question: Any) -> dict[str, Any]:
        import httpx

        if self._client is None:
            headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
            self._client = httpx.AsyncClient(
                headers=headers, timeout=httpx.Timeout(self._config.request_seconds, pool=None)
            )
        messages = [
            {"role": "system", "content": f"{self._config.instructions}\n{_REPLY}"},
            {"role": "user", "content": question},
        ]
        try:
            response = await self._client.post(self._url, json={"model": self._config.model, "messages": messages})
        except httpx.HTTPError as error:
            raise _Failure(type(error).__name__) from None
        if (status := response.status_code) != 200:
            wait = _retry_after(response.headers.get("Retry-After", ""))
            raise _Failure(f"HTTP {status}", status in _TRANSIENT or status >= 500, wait)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            content = response.json()["choices"][0]["message"]["content"]
            found = _last_verdict(content)
            feedback = found["feedback"] if isinstance(found.get("feedback"), str) else ""
            if 0 <= (score := float(found["score"])) <= 1:
                return {"score": score, "feedback": feedback.replace(self._key, "[key]") if self._key else feedback}
        raise _Failure("its reply holds no score from 0 to 1")


def _as_text(prompt: Any) -> str:
    def content(value: Any) -> str:
        return value if isinstance(value, str) else "".join(part.get("text") or IMAGE_MARK for part in value)

    return prompt if isinstance(prompt, str) else "\n".join(f"{m['role']}: {content(m['content'])}" for m in prompt)


def _last_verdict(content: str) -> dict[str, Any]:
    """Models wrap their JSON in prose or fences, and may quote a score from the response before giving their own."""
    found: dict[str, Any] = {}
    end = 0
    for brace in re.finditer(r"\{", content):
        if brace.start() >= end:
            with contextlib.suppress(ValueError):
                value, end = json.JSONDecoder().raw_decode(content, brace.start())
                found = value if "score" in value else found
    return found


def _retry_after(header: str) -> float:
    """In seconds, or as a date."""
    with contextlib.suppress(ValueError):
        return seconds if math.isfinite(seconds := float(header)) else 0.0
    with contextlib.suppress(ValueError, TypeError):
        return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    return 0.0
