"""HTTP requests under one deadline, which another thread can break off.

The SDK's timeout bounds each read, not their sum, and closing a response does not wake the thread
that reads it. So a second thread sends the request and then watches the clock, and a call is
broken off by shutting its socket down.

A call that is not streamed has nobody to break it off and next to no body to wait for, so it is
spared that thread: its reads are given the time that is left, and the clock is checked after each.
"""

import contextvars
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue

import httpx2
from openai import OpenAI, RequestOptions

from turnkeep.errors import ModelError, ModelTimeout, TurnkeepError
from turnkeep.models.dialect import Json

_CONNECT_SECONDS = 5.0


class Exchange:
    """The requests of one model call. Leaving the `with` block frees the connection."""

    def __init__(self, client: OpenAI, timeout: float, *, is_watched: bool) -> None:
        self.stopped: TurnkeepError | None = None
        self._client, self._timeout, self._is_watched = client, timeout, is_watched
        self._deadline = time.monotonic() + timeout
        self._lock = threading.Lock()
        self._response: httpx2.Response | None = None
        self._answers: SimpleQueue[httpx2.Response | Exception] = SimpleQueue()
        self._new_deadlines: SimpleQueue[float | None] = SimpleQueue()

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, *_: object) -> None:
        self._new_deadlines.put(None)
        with self._lock:
            self.stopped = self.stopped or ModelError("The model call is over.")
            if self._response is not None:
                self._response.close()

    @property
    def remaining(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def post(self, path: str, body: Json, attempt: int) -> httpx2.Response:
        """Send once, and return when the headers have come. The SDK's errors pass through."""
        if self.stopped:
            raise self.stopped
        if not self._is_watched:
            self._response = self._send(path, body, attempt)
            self._response.request.extensions["timeout"]["read"] = self._patience
            return self._response
        arguments = (self._send_and_watch, path, body, attempt)
        threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()
        try:
            answer = self._answers.get(timeout=self.remaining)
        except Empty:
            raise self.timed_out() from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def chunks(self, response: httpx2.Response) -> Iterator[bytes]:
        """The body as it arrives."""
        try:
            for chunk in response.iter_bytes():
                yield chunk
                if not (self._is_watched or self.remaining):
                    self.stopped = self.timed_out()
                    break
        except Exception as error:  # noqa: BLE001 - each HTTP library that the SDK takes has its own
            cause = type(error).__name__
            if "Timeout" in cause:
                raise self.timed_out() from None
            broken = ModelError(f"The connection to the model provider broke mid-reply ({cause}).")
            raise self.stopped or broken from None
        if self.stopped:
            raise self.stopped

    def pause(self, seconds: float) -> None:
        """Wait between attempts, unless the call is broken off."""
        with suppress(Empty):
            self._answers.get(timeout=seconds)

    def end_within(self, seconds: float) -> None:
        """Bring the deadline forward."""
        self._new_deadlines.put(min(seconds, self.remaining))

    def hang_up(self) -> None:
        """Break off the call. Harmless once it is over."""
        self._stop(ModelError("The model call was stopped.", retryable=False))

    def timed_out(self) -> ModelTimeout:
        """The error for a call whose time, or whose client's patience, has run out."""
        waited = self._timeout - self.remaining
        return ModelTimeout(f"The model provider did not finish its reply in {waited:.3g} s.")

    def _send(self, path: str, body: Json, attempt: int) -> httpx2.Response:
        options = self._options(attempt)
        return self._client.post(
            path, cast_to=httpx2.Response, body=body, options=options, stream=True
        )

    def _send_and_watch(self, path: str, body: Json, attempt: int) -> None:
        try:
            response = self._send(path, body, attempt)
        except Exception as error:  # noqa: BLE001 - raised again by the thread that waits
            self._answers.put(error)
            return
        with self._lock:
            if self.stopped:
                response.close()
                return
            self._response = response
        self._answers.put(response)
        seconds: float | None = self.remaining
        try:
            while seconds is not None:
                seconds = self._new_deadlines.get(timeout=seconds)
        except Empty:
            self._stop(self.timed_out())

    @property
    def _patience(self) -> float:
        """How long one read may wait."""
        own = self._client.timeout
        seconds = own if isinstance(own, float | int | None) else own.read
        return max(0.001, min(self.remaining, seconds or self._timeout))

    def _options(self, attempt: int) -> RequestOptions:
        seconds = self._patience
        return {
            "max_retries": 0,  # The SDK would sleep and retry past the deadline.
            "timeout": httpx2.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS)),
            "headers": {"x-stainless-retry-count": str(attempt)},
            "security": {"bearer_auth": True},
        }

    def _stop(self, reason: TurnkeepError) -> None:
        with self._lock:
            self.stopped = self.stopped or reason
            self._answers.put(self.stopped)
            response = self._response
            # Once closed, or under HTTP/2, the connection may be carrying another call.
            if response is None or response.is_closed or response.http_version == "HTTP/2":
                return
            stream = response.extensions.get("network_stream")
            if stream and (connection := stream.get_extra_info("socket")):
                with suppress(OSError):
                    # A TLS socket's own method would drop its state under the reading thread.
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)
