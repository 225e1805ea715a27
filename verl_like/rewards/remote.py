"""Posting to somebody else's server, with a bound on the requests at once, and with retries."""

import asyncio
import contextlib
import json
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any

from verl_like.errors import excerpt, summary
from verl_like.rewards.outcome import Outage, Unusable

ATTEMPTS = 6  # not counting those that the server asked us to repeat later
FIRST_PAUSE_SECONDS = 0.5
LONGEST_OUTAGE_SECONDS = 600.0
WRONG_SETTING = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)
WORTH_REPEATING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)

Check = Callable[[Any], object]  # raises if a reply is not of the expected form


@dataclass(frozen=True)
class _Setback:
    reason: str
    retry_after: float | None = None  # seconds, if the server has named any


class RemoteServer:
    """For use on the background loop. `key` is the setting with its address: messages never hold the address itself."""

    def __init__(
        self, key: str, max_concurrent: int, request_seconds: float, patience: float, api_key: str | None = None
    ) -> None:
        self._key = key
        self._places = asyncio.Semaphore(max_concurrent)
        self._request_seconds = request_seconds
        self._patience = patience
        self._api_key = api_key
        self._quiet_until = 0.0  # a `Retry-After` holds back every request
        self._failing_since: float | None = None

    async def request(self, url: str, body: Any, check: Check) -> Any:
        """The JSON of a good reply, within `patience` seconds. Without a `body` it is a GET.

        Raises `Unusable` if no later request would fare better, and otherwise `Outage`.
        """
        deadline = time.monotonic() + self._patience
        setback = _Setback("no answer in time")
        failures = 0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                while failures < ATTEMPTS and self._quiet_until < deadline:
                    reply = await self._attempt(url, body, check)
                    if not isinstance(reply, _Setback):
                        self._failing_since = None
                        return reply
                    setback = reply
                    if setback.retry_after is None:
                        failures += 1
                        if failures < ATTEMPTS:
                            await asyncio.sleep(FIRST_PAUSE_SECONDS * 2 ** (failures - 1) * random.uniform(1, 1.5))
        if self._quiet_until >= deadline:
            setback = _Setback(f"a request to wait for another {self._quiet_until - time.monotonic():.0f} s")
        raise self._given_up(setback)

    def _given_up(self, last: _Setback) -> Outage:
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        seconds = time.monotonic() - self._failing_since
        if seconds > LONGEST_OUTAGE_SECONDS:
            return Unusable(f"the server at {self._key} has failed for {seconds:.0f} s, last with {last.reason}")
        return Outage(f"the server at {self._key} gave {last.reason}")

    async def _attempt(self, url: str, body: Any, check: Check) -> Any:
        import aiohttp

        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        timeout = aiohttp.ClientTimeout(total=self._request_seconds)
        method = "GET" if body is None else "POST"
        async with self._places:
            while (seconds := self._quiet_until - time.monotonic()) > 0:
                await asyncio.sleep(seconds)
            try:
                async with (
                    aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
                    session.request(method, url, json=body, headers=headers, allow_redirects=False) as response,
                ):
                    content = await response.read()
            except TimeoutError:
                return _Setback(f"no answer within {self._request_seconds:g} s")
            except aiohttp.ClientError as error:
                return _Setback(f"no answer ({summary(error)})")
            if response.status != HTTPStatus.OK:
                return self._refusal(response.status, response.headers.get("Retry-After"), content)
        try:
            reply = json.loads(content)
            check(reply)
        except (ValueError, LookupError, TypeError):
            return _Setback(f"a reply that is no result: {self._quoted(content)}")
        return reply

    def _refusal(self, status: int, retry_after: str | None, content: bytes) -> _Setback:
        reason = f"status {status}: {self._quoted(content)}"
        if status in WRONG_SETTING or status < HTTPStatus.BAD_REQUEST:
            raise Unusable(f"the server at {self._key} gave {reason}")
        if status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in WORTH_REPEATING:
            raise Outage(f"the server at {self._key} gave {reason}")
        seconds = seconds_to_wait(retry_after)
        if seconds is not None:
            self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)
        return _Setback(reason, seconds)

    def _quoted(self, content: bytes) -> str:
        text = " ".join(content.decode(errors="replace").split())
        if self._api_key:
            text = text.replace(self._api_key, "<hidden>")
        return excerpt(text, 300)


def seconds_to_wait(retry_after: str | None) -> float | None:
    """The header holds seconds or a date. None if it asks for no wait."""
    if retry_after is None:
        return None
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except ValueError:
            return None
    return seconds if 0 < seconds < math.inf else None
