"""The `bisect` engine: split the input box until bounds refute every part. Sound and complete.

Threads take boxes best first from one queue, and the compiled kernel works through each depth first for a while.
"""

from __future__ import annotations

import heapq
import itertools
import math
import threading
import time
from collections.abc import Generator

import numpy as np

from relucid.bounding.backsub import back_substitute
from relucid.bounding.triangular_form import TooLarge, TriangularForm, triangular_form_of
from relucid.bounding.twins import triangular_twins
from relucid.core.arrays import Floats
from relucid.core.errors import Undecided
from relucid.core.rounding import TINY
from relucid.kernels.explorer import Explorer, OpenBox, Outcome, Task, load_kernel
from relucid.parallel.helpers import DelegatedWork
from relucid.search import heuristics
from relucid.search.bisect.curve_tables import tabulated
from relucid.search.bisect.remote import RemoteExplorer, untouched
from relucid.search.branch.engine import branch
from relucid.search.context import Context, Doubt, Query, Search
from relucid.search.schedule import Runner, first_of
from relucid.spec.regions import box_halves

_BOX_BYTES = 600
_BOXES_SCANNED_PER_TURN = 500  # on average, for the bound that progress shows


def _task(form: TriangularForm, context: Context) -> Task:
    gates = list(context.problem.goal.post_order())
    numbers = {gate: number for number, gate in enumerate(gates)}
    links = [
        (child, numbers[gate])
        for gate in gates
        for child in [*gate.margins.tolist(), *(-1 - numbers[inner] for inner in gate.gates)]
    ]
    children, parents = np.array(links, dtype=np.intp).T.copy()
    needs_all = np.array([gate.needs_all for gate in gates])
    kinds = tuple(dict.fromkeys(filter(None, form.curves)))
    curve_of = np.array([2 * kinds.index(op) if op else -1 for op in form.curves], dtype=np.intp)
    rows = form.rows.matrix, form.rows.error
    twin_of = np.full(len(curve_of), -1, np.intp)
    if (second := context.judge.network.second_from) is not None:
        twin_of = triangular_twins(form, context.problem.box.outer, second)
    return Task(*rows, form.levels, curve_of, twin_of, tabulated(kinds), (children, parents), needs_all, form.known)


class _Queue:
    """Open boxes, taken by turns in two orders, because either alone can dwell on a plateau for long.

    One goes by the least value seen in a box. The other divides that by the box's slack, so favours large ones;
    when minimising, it goes by the lower bound.
    """

    def __init__(self, query: Query) -> None:
        self._query = query
        self.boxes: dict[int, OpenBox] = {}
        self._heaps: list[list[tuple[float, int]]] = [[], []]
        self._numbers, self._turn = itertools.count(), 0

    def put(self, box: OpenBox) -> None:
        number, self._box_bytes = next(self._numbers), _BOX_BYTES + 64 * len(box.low)
        self.boxes[number] = box
        heapq.heappush(self._heaps[0], (box.score, number))
        slack = abs(self._query.level - box.bound) + TINY
        heapq.heappush(self._heaps[1], (box.bound if self._query.is_minimising else box.score / slack, number))

    def take(self) -> OpenBox:
        if len(self.boxes) > heuristics.MOST_QUEUED or not self._query.budget.fits(len(self.boxes) * self._box_bytes):
            return self.boxes.popitem()[1]
        self._turn = 1 - self._turn
        while (number := heapq.heappop(self._heaps[self._turn])[1]) not in self.boxes:
            pass
        return self.boxes.pop(number)


class _Frontier:
    """The open boxes, and what the threads have found for the main thread to look at."""

    def __init__(self, task: Task, root: OpenBox, query: Query) -> None:
        self.task, self.query = task, query
        self.changed = threading.Condition()
        self.queue = _Queue(query)
        self.queue.put(root)
        self.running: list[OpenBox] = []
        self.candidates: list[Floats] = []
        self.stuck: list[OpenBox] = []
        self.drowned: set[OpenBox] = set()  # those that were stuck at once, on the error term
        self.settled, self.visited = 0.0, 0
        self.shortfall = -TINY  # a point that beat the aim by this much did not replay
        self.started = time.perf_counter()
        self.is_closed = False
        self.threads: list[threading.Thread] = []
        self.turns: list[tuple[OpenBox, Outcome]] | None = None  # for a certificate
        self.failure: Exception | None = None  # of a helping thread
        self.remote, self.delegated = RemoteExplorer(task), DelegatedWork[list[OpenBox]](query.helpers)

    def take_turn(self, explorer: Explorer) -> None:
        with self.changed:
            self.changed.wait_for(
                lambda: self.queue.boxes or not self.running or self.is_closed, heuristics.LONGEST_TURN
            )
            if self.is_closed or not self.queue.boxes:
                return
            box = self.queue.take()
            self.running.append(box)
        seconds = min(max((time.perf_counter() - self.started) / 8, heuristics.SHORTEST_TURN), heuristics.LONGEST_TURN)
        self._file(box, explorer.search(box, seconds * 1e9, self.query.level, self.query.aim - self.shortfall))

    def _file(self, box: OpenBox, outcome: Outcome) -> None:
        with self.changed:
            if self.turns is not None:
                self.turns.append((box, outcome))
            for child in outcome.boxes:
                self.queue.put(child)
            if outcome.candidate is not None:
                self.candidates.append(outcome.candidate)
            if outcome.stuck is not None:
                if outcome.visited == 1:
                    self.drowned.add(outcome.stuck)
                self.stuck.append(outcome.stuck)
            self.settled += outcome.settled
            self.visited += outcome.visited
            self.running.remove(box)  # only now, so that a box is never lost to a failing thread or worker
            self.changed.notify_all()

    def exchange(self) -> None:
        """Give a cluster some boxes, and take back what is left of earlier ones. Threads use the cores here."""
        query, delegated = self.query, self.delegated
        for boxes, outcome in delegated.returned(is_idle=False):
            self._file(boxes[0], outcome or untouched(boxes))
        while (
            query.helpers.is_remote
            and delegated.are_worthwhile
            and len(self.queue.boxes) > 1
            and query.helpers.has_room
        ):
            with self.changed:
                count = min(math.ceil(len(self.queue.boxes) / (2 + 2 * query.helpers.size)), heuristics.MOST_BOXES_SENT)
                boxes = sorted((self.queue.take() for _ in range(count)), key=lambda box: box.bound)
                self.running += boxes[:1]  # the one with the least bound stands for all
            levels = query.level, query.aim - self.shortfall
            if boxes:  # a thread may have taken the last
                delegated.send(boxes, self.remote.explore, boxes[::-1], *levels, query.budget.part(delegated.seconds))

    @property
    def has_boxes(self) -> bool:
        with self.changed:
            return bool(self.queue.boxes or self.running)

    def add_thread(self) -> None:
        """Start another thread on the queue, if the query has one to spare."""
        if self.query.spare_threads.acquire(blocking=False):
            self.threads.append(threading.Thread(target=self._assist, daemon=True))
            self.threads[-1].start()

    def close(self) -> None:
        """Return once the threads have ended, which takes each at most one turn."""
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()
        for thread in self.threads:
            thread.join()

    def _assist(self) -> None:
        try:
            explorer = Explorer(self.task)
            while self.has_boxes and not self.is_closed:
                self.take_turn(explorer)
        except Exception as error:
            self.failure = error
        finally:
            self.query.spare_threads.release()

    def least_bound(self) -> float:
        with self.changed:
            return min(
                (box.bound for box in (*self.queue.boxes.values(), *self.running, *self.stuck)), default=math.inf
            )


class _Bisection:
    def __init__(self, context: Context, form: TriangularForm, depth: int) -> None:
        self.context, self.free, self.depth = context, form.free_inputs, depth
        low, high = (tuple(end[self.free].tolist()) for end in context.problem.box.outer)
        self.frontier = _Frontier(_task(form, context), OpenBox(0.0, 1.0, -math.inf, low, high), context.query)
        self.frontier.turns = context.notes.turns if context.notes else None
        self.explorer = Explorer(self.frontier.task)
        self.doubt = Doubt()

    def _embedded(self, values: Floats | tuple[float, ...], side: int) -> Floats:
        point = self.context.problem.box.outer[side].copy()
        point[self.free] = values
        return point

    def _within(self, box: OpenBox) -> Context:
        return self.context.within(self._embedded(box.low, 0), self._embedded(box.high, 1))

    def _settles_afresh(self, box: OpenBox) -> Generator[None, None, bool]:
        """Multiplied out, a runtime's rounding grows with each unstable layer. A smaller box has fewer of those."""
        is_executed = self.context.judge.network.arithmetic != "real"
        if not (is_executed and box in self.frontier.drowned and self.depth < heuristics.MOST_FRESH_STARTS):
            return False
        self.frontier.drowned.remove(box)
        if (part := self._within(box)).problem.box.is_empty:
            return False
        part.offer(part.centre)
        if not part.refutes(back_substitute(part.problem.graph, (part.centre, part.centre), None, part.budget)):
            return False  # the margin is within the true error term too
        try:
            for _ in _by_halves(part, self.depth + 1):
                yield None
        except Undecided:
            return False
        return True

    def until_stuck(self) -> Search:
        frontier = self.frontier
        turn, bound = 0, -math.inf
        while frontier.has_boxes or frontier.stuck:
            if frontier.stuck:
                if not (yield from self._settles_afresh(frontier.stuck[0])):
                    return
                frontier.settled += frontier.stuck.pop(0).share
                yield self.doubt.report(frontier.settled, bound)
                continue
            turn += 1
            frontier.take_turn(self.explorer)
            frontier.exchange()
            if frontier.failure:
                raise frontier.failure
            is_worthwhile = time.perf_counter() - frontier.started > heuristics.SOLO_SECONDS and frontier.queue.boxes
            if is_worthwhile:
                frontier.add_thread()
            self._judge_candidates()
            if turn % (1 + len(frontier.queue.boxes) // _BOXES_SCANNED_PER_TURN) == 0:
                bound = frontier.least_bound()
            yield self.doubt.report(frontier.settled, bound)

    def _judge_candidates(self) -> None:
        frontier, context = self.frontier, self.context
        while frontier.candidates:
            point = self._embedded(frontier.candidates.pop(), 0)
            aim = context.query.aim
            context.offer(point)
            if context.query.aim == aim:
                value = context.problem.goal.value(context.margins_at(point[:, None]))[0]
                if not context.query.is_minimising or value < aim:
                    frontier.shortfall = max(2 * frontier.shortfall, 2 * abs(aim - value), 1e-12)

    def through_stuck_boxes(self) -> Search:
        while self.frontier.has_boxes or self.frontier.stuck:
            yield from self.until_stuck()
            while self.frontier.stuck:
                part = self._within(self.frontier.stuck.pop())
                try:
                    for _ in () if part.problem.box.is_empty else branch(part):
                        yield None
                except Undecided as error:
                    self.doubt.note(error)
                yield self.doubt.report(self.frontier.settled, self.frontier.least_bound())
        self.doubt.conclude()


def bisect(context: Context, depth: int = 0) -> Search:
    problem = context.problem
    if not len(problem.free_inputs):
        yield from branch(context)
        return
    try:
        form = triangular_form_of(problem.graph, *problem.box.outer, problem.free_inputs, context.budget)
    except TooLarge:
        form = None
    if form is None:
        yield from _by_halves(context, depth)
        return
    load_kernel(context.query.on_compile)
    search = _Bisection(context, form, depth)
    try:
        yield from search.until_stuck()
        if search.frontier.stuck:
            # A zero margin along a whole kink leaves endless stuck boxes, but few phases to branch on.
            yield from first_of([Runner(search.through_stuck_boxes()), Runner(branch(context))])
    finally:
        search.frontier.close()
        context.count("boxes", search.frontier.visited)


def _by_halves(context: Context, depth: int) -> Search:
    """Too many ReLUs are unstable for the kernel, so make the box smaller first."""
    yield None
    if context.refutes(context.rough_bounds) or context.refutes(context.bounds):
        return
    low, high = context.problem.box.outer
    axis = int(np.argmax(high - low))
    middle = low[axis] / 2 + high[axis] / 2
    if len(context.problem.free_inputs) > heuristics.MOST_INPUTS_TO_PRESPLIT or not low[axis] < middle < high[axis]:
        raise Undecided("the problem is too large for input bisection")
    doubt = Doubt()
    for done, half in enumerate(box_halves(low, high, axis)):
        try:
            for step in bisect(context.within(*half), depth):
                yield step and doubt.report((done + step.settled) / 2, context.least_value(context.bounds))
        except Undecided as error:
            doubt.note(error)
    doubt.conclude()
