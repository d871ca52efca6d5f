"""A thread that runs tasks in order, and exists only while there are some."""

import os
import queue
import threading
from collections.abc import Callable

# A thread that stayed would keep the library from ever finding its job deadlocked.
_IDLE_SECONDS = 2


class SerialThread:
    def __init__(self, name: str, setup: Callable[[], object] = object) -> None:
        """Each new thread calls `setup` first."""
        self._name = name
        self._setup = setup
        self._tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._changed = threading.Condition(threading.Lock())
        self._is_running = False
        self._thread = 0
        self._process = os.getpid()
        self.unfinished = 0

    def submit(self, task: Callable[[], object]) -> None:
        """The task must not raise."""
        with self._changed:
            if not self._is_running:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._is_running = True
            self.unfinished += 1
            self._tasks.put(task)

    def drain(self, seconds: float | None) -> bool:
        """Waits that long for every task to end, and says whether they have. A forked child has none."""
        if self._process != os.getpid():
            return True
        with self._changed:
            return self._changed.wait_for(lambda: not self.unfinished, seconds)

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Lets a task wait for a later one, by running those in between. Other threads return at once."""
        while self._thread == threading.get_ident() and not is_done():
            self._run_next(self._tasks.get)

    def _run(self) -> None:
        self._thread = threading.get_ident()
        self._setup()
        while True:
            try:
                self._run_next(lambda: self._tasks.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._changed:
                    if not self.unfinished:
                        self._is_running = False
                        self._thread = 0
                        return

    def _run_next(self, take: Callable[[], Callable[[], object]]) -> None:
        # Whatever the task holds is freed before anyone learns that it has ended.
        take()()
        with self._changed:
            self.unfinished -= 1
            self._changed.notify_all()
