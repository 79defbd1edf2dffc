"""Queue the jobs that wait for a worker, grouped so that the jobs of one group can be sent as one batch."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from fuseline.jobs._futures import Route, Submission

Group = OrderedDict[Submission, None]
_COMPARED = 64  # groups at most, so that choosing one stays quick when every job has a group of its own


class Waiting:
    """Of one priority. Routes take turns, and so do the groups of a route; a group is in order of arrival."""

    def __init__(self) -> None:
        self.routes: OrderedDict[Route, OrderedDict[Hashable, Group]] = OrderedDict()
        self.count = 0
        self.extra: set[Submission] = set()  # those that came from an event loop when there was no room
        self.unawaited: set[Submission] = set()  # the extra ones for which no coroutine waits

    @property
    def places_taken(self) -> int:
        """Extra submissions take none, or a busy event loop would keep threads waiting for ever."""
        return self.count - len(self.extra)

    def clear(self) -> None:
        self.routes, self.count, self.extra, self.unawaited = OrderedDict(), 0, set(), set()

    def count_as_extra(self, submission: Submission) -> None:
        self.extra.add(submission)
        self.unawaited.add(submission)
        submission.future._unawaited = self.unawaited

    def _left(self, submissions: Sequence[Submission]) -> None:
        self.count -= len(submissions)
        if self.extra:
            self.extra.difference_update(submissions)
            self.unawaited.difference_update(submissions)

    def add(self, submission: Submission, first: bool = False) -> int:
        """Returns how many its group now has."""
        if (groups := self.routes.get(submission.route)) is None:
            groups = self.routes[submission.route] = OrderedDict()
        if (group := groups.get(submission.group)) is None:
            group = groups[submission.group] = OrderedDict()
        group[submission] = None
        self.count += 1
        if first:
            group.move_to_end(submission, last=False)
        return len(group)

    def discard(self, submission: Submission) -> None:
        groups = self.routes.get(submission.route)
        if groups and (group := groups.get(submission.group)) and submission in group:
            del group[submission]
            self._left([submission])
            self._tidy(submission.route, submission.group, served=False)

    def next_group(self, route: Route) -> tuple[Hashable, Group]:
        """A padded job gives its turn to the bucket that has waited longest, so a popular one is no slower."""
        groups = self.routes[route].items()
        job = next(iter((found := next(iter(groups)))[1])).job
        if job.batching and job.batching.padding:
            own = [(key, group) for key, group in itertools.islice(groups, _COMPARED) if next(iter(group)).job is job]
            return min(own, key=lambda each: next(iter(each[1])).submitted)
        return found

    def take(self, route: Route, key: Hashable, most: int) -> list[Submission]:
        """The first of a group, and those after it that fit in `most` rows."""
        group, taken = self.routes[route][key], list[Submission]()
        for submission in group:
            if (most := most - submission.item.rows) < 0 and taken:
                break
            taken.append(submission)
        for submission in taken:
            del group[submission]
        self._left(taken)
        self._tidy(route, key, served=True)
        return taken

    def _tidy(self, route: Route, key: Hashable, served: bool) -> None:
        groups = self.routes[route]
        if served:
            groups.move_to_end(next(iter(groups)))
        if not groups[key]:
            del groups[key]
        if not groups:
            del self.routes[route]
        elif served:
            self.routes.move_to_end(route)
