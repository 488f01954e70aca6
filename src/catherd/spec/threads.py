"""Running users' blocking code, which may never return, so that it cannot keep the process alive."""

import asyncio
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import islice
from typing import Any

MAX_ITEMS = 10_000_000


class _Daemons(ThreadPoolExecutor):
    """The standard pool has a fixed size, which hung calls use up, and Python waits for its threads at exit."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, partial(fn, *args, **kwargs)))
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="catherd", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            future, job = self._jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
            del future, job
            self._idle.release()


_threads = _Daemons()


def in_thread[T](function: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_threads, contextvars.copy_context().run, function)


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async."""

    def blocking() -> Any:
        try:
            result = function(*args, **kwargs)
            # A generator does its work, and raises its errors, only when it is read.
            return list(islice(result, MAX_ITEMS)) if isinstance(result, Iterator) else result
        except StopIteration as error:  # a future cannot carry it
            raise RuntimeError("StopIteration") from error

    try:
        result = function(*args, **kwargs) if is_async(function) else await in_thread(blocking)
        if inspect.isasyncgen(result):
            return [item async for item in result]
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error


def block[T](work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from sync code. It has a loop of its own, so this works inside a notebook too."""
    started: list[asyncio.Task[Any] | None] = []
    ended = threading.Event()

    async def guarded() -> T:
        started.append(asyncio.current_task())
        try:
            return await work
        finally:
            ended.set()

    future = asyncio.run_coroutine_threadsafe(guarded(), _background())
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        if started:
            ended.wait()  # for effects in flight; a second interrupt ends the wait
        raise


@cache
def _background() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_threads)
    threading.Thread(target=loop.run_forever, name="catherd", daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=_threads.reset)
    os.register_at_fork(after_in_child=_background.cache_clear)
