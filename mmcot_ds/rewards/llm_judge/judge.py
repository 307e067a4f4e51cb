"""Asks the LLM judge about each sample of a group, and retries the requests that fail.

A sample for which the server fails gets no score. It never gets a score of 0, which would mark it as wrong.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import tenacity
from PIL import Image

from mmcot_ds.config.rewards import JudgeConfig
from mmcot_ds.core import event_loop
from mmcot_ds.core.errors import InputError
from mmcot_ds.rewards.callers import Caller, Pending
from mmcot_ds.rewards.llm_judge.client import ChatClient, RequestError
from mmcot_ds.rewards.llm_judge.question import Content, question
from mmcot_ds.rewards.llm_judge.reply import read_reply
from mmcot_ds.rewards.scores import Arguments, Score

logger = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 60.0
_REPLY_FORMAT = (
    'Reply with one JSON object: {"feedback": "what is wrong, in a sentence or two", "score": a number from 0 to 1}.'
)


class LlmJudge(Caller):
    """A reward that sends one request for each sample. A sample's attempts together take at most `timeout_seconds`."""

    def __init__(self, config: JudgeConfig, timeout_seconds: float) -> None:
        self._config = config
        self._timeout_seconds = timeout_seconds
        self._client = ChatClient(config)
        self._logged_causes: set[str] = set()

    def start(self, arguments: Arguments, samples: int) -> Pending:
        return partial(self.score, **arguments)

    def check_available(self) -> None:
        """Asks the server one simple question, with the usual retries."""
        messages = self._messages(question("What is 1 + 1?", "2", [], [], "2", send_images=False))
        try:
            body = event_loop.run(self._with_retries(partial(self._client.complete, messages)))
        except RequestError as error:
            raise InputError(
                f"The LLM judge, '{self._config.model}' at {self._client.url}, failed a first request: {error}."
            ) from None
        # This is no error, because the user's instructions may not apply to the question.
        failure = read_reply(body).failure
        if failure is not None:
            logger.warning("The LLM judge was asked a trial question, and %s.", failure)

    def close(self) -> None:
        event_loop.run(self._client.close())

    async def score(
        self,
        prompts: list[Any],
        completions: list[Any],
        prompt_images: list[list[Image.Image]],
        completion_images: list[list[Image.Image]],
        answer: list[Any] | None = None,
    ) -> list[Score]:
        answers = answer or [None] * len(prompts)
        samples = zip(prompts, completions, prompt_images, completion_images, answers, strict=True)
        questions = [question(*sample, send_images=self._config.images) for sample in samples]
        return await asyncio.gather(*map(self._score_sample, questions))

    async def _score_sample(self, content: Content) -> Score:
        try:
            return await self._with_retries(partial(self._request_score, content))
        except RequestError as error:
            self._warn_once(str(error))
            return Score(None, failure=str(error))

    async def _request_score(self, content: Content) -> Score:
        score = read_reply(await self._client.complete(self._messages(content)))
        if score.failure is not None:
            raise RequestError(score.failure)
        return Score(score.value, self._client.mask_key(score.feedback or ""))  # Feedback is stored with the run.

    async def _with_retries(self, request: Callable[[], Awaitable[T]]) -> T:
        """Returns the result of the first attempt that succeeds, or raises the RequestError of the last."""
        # An AsyncRetrying object keeps the state of the current call, so concurrent samples can't share one.
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: isinstance(error, RequestError) and error.retryable),
            stop=(
                tenacity.stop_after_attempt(self._config.retries + 1)
                | tenacity.stop_before_delay(self._timeout_seconds)
            ),
            wait=_seconds_until_retry,
            reraise=True,
        )
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await retrying(request)
        except TimeoutError:
            raise RequestError("it took longer than reward.timeout_seconds") from None

    def _messages(self, content: Content) -> list[dict[str, Any]]:
        return [
            {"role": "system", "content": f"{self._config.instructions}\n{_REPLY_FORMAT}"},
            {"role": "user", "content": content},
        ]

    def _warn_once(self, cause: str) -> None:
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            logger.warning(
                "The LLM judge failed (%s), so a sample has no score from it. Each cause is logged only once, and the "
                "metric `rewards/judge/failed` counts the samples.",
                cause,
            )


def _seconds_until_retry(state: tenacity.RetryCallState) -> float:
    """Returns the exponential back-off, or the server's Retry-After if that is longer."""
    backoff = tenacity.wait_exponential(multiplier=FIRST_WAIT_SECONDS, max=LONGEST_WAIT_SECONDS)
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, RequestError)
    return max(backoff(state), error.retry_after)
