"""The open boxes of one bisection, and the threads and workers that take turns on them in the kernel."""

from __future__ import annotations

import math
import threading
import time

from relucid.core.arrays import Floats
from relucid.core.rounding import TINY
from relucid.kernels.explorer import Explorer, OpenBox, Outcome, Task
from relucid.parallel.helpers import DelegatedWork
from relucid.search import heuristics
from relucid.search.bisect.remote import RemoteExplorer, untouched
from relucid.search.context import Query
from relucid.search.tree import PartQueue, Tally, by_bound

_BYTES_PER_INPUT = 64  # of a box: two Python floats in tuples


class BoxFrontier:
    """Every open box is queued, running or stuck. Only the search's own thread takes candidates and stuck boxes.

    Two orders take turns to pick the next box, because either alone can dwell on a plateau for long.
    """

    def __init__(self, task: Task, root: OpenBox, query: Query, turns: list[tuple[OpenBox, Outcome]] | None) -> None:
        """Each turn in the kernel is added to `turns`, if a certificate needs them."""
        self._task, self._query, self._turns = task, query, turns
        self._changed = threading.Condition()
        orders = [by_bound if query.is_minimising else self._score_per_slack, _score]
        self._queue = PartQueue(query.budget, orders, _BYTES_PER_INPUT * len(root.low), oldest_wins_ties=True)
        self._queue.put(root)
        self._running: list[OpenBox] = []
        self.stuck: list[OpenBox] = []  # splitting does not help them
        self.stuck_at_once: set[OpenBox] = set()  # those of them that the error term held up from the start
        self.candidates: list[Floats] = []  # values of the free inputs that may be witnesses
        self.shortfall = -TINY  # a point that beat the aim by this much did not replay
        self.tally, self.visited = Tally(), 0
        self._started, self._explorer = time.perf_counter(), Explorer(task)
        self._threads: list[threading.Thread] = []
        self._failure: Exception | None = None  # of one of those threads
        self._is_closed = False
        self._remote, self._delegated = RemoteExplorer(task), DelegatedWork[list[OpenBox]](query.helpers)

    def _score_per_slack(self, box: OpenBox) -> float:
        """This order favours large boxes."""
        return box.score / (abs(self._query.level - box.bound) + TINY)

    @property
    def has_boxes(self) -> bool:
        with self._changed:
            return bool(self._queue or self._running or self.stuck)

    @property
    def least_bound(self) -> float:
        with self._changed:
            return min([self._queue.least_bound, *map(by_bound, self._running), *map(by_bound, self.stuck)])

    def advance(self) -> None:
        """Take one turn on this thread, and keep the other threads and the cluster at work."""
        self._take_turn(self._explorer)
        self._exchange()
        if self._failure:
            raise self._failure
        needs_help = self._queue and time.perf_counter() - self._started > heuristics.SOLO_SECONDS
        if needs_help and self._query.spare_threads.acquire(blocking=False):
            self._threads.append(threading.Thread(target=self._assist, daemon=True))
            self._threads[-1].start()

    def close(self) -> None:
        """Return once the threads have ended, which takes each at most one turn."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _assist(self) -> None:
        try:
            explorer = Explorer(self._task)
            while not self._is_closed and (self._queue or self._running):
                self._take_turn(explorer)
        except Exception as error:
            self._failure = error
        finally:
            self._query.spare_threads.release()

    def _take_turn(self, explorer: Explorer) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or not self._running or self._is_closed, heuristics.LONGEST_TURN)
            if self._is_closed or not self._queue:
                return
            box = self._queue.take()
            self._running.append(box)
        elapsed = time.perf_counter() - self._started
        seconds = min(max(elapsed * heuristics.TURN_SHARE, heuristics.SHORTEST_TURN), heuristics.LONGEST_TURN)
        self._file(box, explorer.search(box, seconds * 1e9, self._query.level, self._query.aim - self.shortfall))

    def _file(self, box: OpenBox, outcome: Outcome) -> None:
        with self._changed:
            if self._turns is not None:
                self._turns.append((box, outcome))
            for child in outcome.boxes:
                self._queue.put(child)
            if outcome.candidate is not None:
                self.candidates.append(outcome.candidate)
            if outcome.stuck is not None:
                if outcome.visited == 1:
                    self.stuck_at_once.add(outcome.stuck)
                self.stuck.append(outcome.stuck)
            self.tally.settled += outcome.settled
            self.visited += outcome.visited
            self._running.remove(box)  # only now, so that a box is never lost to a failing thread or worker
            self._changed.notify_all()

    def _exchange(self) -> None:
        """Give a cluster some boxes, and take back what is left of earlier ones. Threads use the cores here."""
        query, delegated, helpers = self._query, self._delegated, self._query.helpers
        for boxes, outcome in delegated.returned(is_idle=False):
            self._file(boxes[0], outcome or untouched(boxes))
        may_send = helpers.is_remote and self._turns is None  # a worker does not say how it has split its boxes
        while may_send and delegated.are_worthwhile and len(self._queue) > 1 and helpers.has_room:
            with self._changed:
                count = min(math.ceil(len(self._queue) / (2 + 2 * helpers.size)), heuristics.MOST_BOXES_SENT)
                boxes = sorted((self._queue.take() for _ in range(count)), key=by_bound)
                self._running += boxes[:1]  # the one with the least bound stands for all
            levels = query.level, query.aim - self.shortfall
            if boxes:  # a thread may have taken the last
                delegated.send(boxes, self._remote.explore, boxes[::-1], *levels, query.budget.part(delegated.seconds))


def _score(box: OpenBox) -> float:
    """The least value of the goal that was seen in it."""
    return box.score
