# Generated from _async/operations.py by scripts/python-generate.sh. Do not edit.
"""A client's calls on what has happened, what is happening, and what it costs. None of them wakes a sandbox."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime

from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._wire import decode, enum_name, strings, timestamp
from sandtree.errors import InvalidArgumentError, ProtocolError, SandtreeError
from sandtree.types import AuditEntry, AuditKind, AuditLog, AuditOutcome, Event, EventKind, SandboxStats, TenantUsage

from .connection import Connection, Retries


class OperationsCalls:
    _connection: Connection

    def audit(
        self,
        *,
        sandbox_id: str | None = None,
        kinds: Sequence[AuditKind | str] = (),
        outcomes: Sequence[AuditOutcome | str] = (),
        subject: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        newest_first: bool = False,
        limit: int | None = None,
        all_tenants: bool = False,
    ) -> AuditLog:
        """The entries of the audit log that match all that is given, or the first `limit` of them."""
        if limit is not None and limit < 1:
            raise InvalidArgumentError(f"the limit is at least 1, not {limit}")
        request = pb.ListAuditEntriesRequest(
            all_tenants=all_tenants,
            sandbox_id=sandbox_id,
            kinds=[enum_name(pb.AuditKind.DESCRIPTOR, kind, "a kind") for kind in strings(kinds, "kinds")],
            outcomes=[
                enum_name(pb.AuditOutcome.DESCRIPTOR, outcome, "an outcome")
                for outcome in strings(outcomes, "outcomes")
            ],
            subject=subject,
            since_time=timestamp(since),
            until_time=timestamp(until),
            newest_first=newest_first,
        )
        last = pb.ListAuditEntriesResponse()

        def entries(page: pb.ListAuditEntriesResponse) -> Sequence[pb.AuditEntry]:
            nonlocal last
            last = page
            return page.entries

        found = self._connection.pages(rpc.LIST_AUDIT_ENTRIES, request, entries, limit)
        return decode(AuditLog, last, entries=[decode(AuditEntry, entry) for entry in found])

    @contextmanager
    def events(
        self,
        *,
        sandbox_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        kinds: Sequence[EventKind | str] = (),
        cursor: str | None = None,
        all_tenants: bool = False,
    ) -> Iterator[Iterator[Event]]:
        """Gives the events that match all that is given, from the start of the block or from an event's `cursor`.

        It carries on if the connection breaks. Where events were lost, it gives one of kind MISSED, despite `kinds`.
        """
        request = pb.WatchEventsRequest(
            cursor=cursor,
            all_tenants=all_tenants,
            sandbox_id=sandbox_id,
            labels=labels,
            kinds=[enum_name(pb.EventKind.DESCRIPTOR, kind, "a kind") for kind in strings(kinds, "kinds")],
        )
        with closing(_batches(self._connection, request)) as batches:
            first = next(batches)
            with closing(_flattened(first, batches)) as events:
                yield events

    def stats(
        self, *, sandbox_id: str | None = None, labels: Mapping[str, str] | None = None, all_tenants: bool = False
    ) -> list[SandboxStats]:
        """What each sandbox uses, as the host sees it, in order of id."""
        return self._connection.pages(
            rpc.LIST_SANDBOX_STATS,
            pb.ListSandboxStatsRequest(all_tenants=all_tenants, sandbox_id=sandbox_id, labels=labels),
            lambda page: [decode(SandboxStats, one, time=page.time.ToDatetime(UTC)) for one in page.stats],
        )

    def usage(self, *, all_tenants: bool = False) -> list[TenantUsage]:
        """What the tenant holds and has used. An admin can ask for all of them, which come in order of name."""
        request = pb.ListUsageRequest(all_tenants=all_tenants)
        found = self._connection.pages(rpc.LIST_USAGE, request, lambda page: page.usage)
        return [decode(TenantUsage, usage) for usage in found]


def _batches(connection: Connection, request: pb.WatchEventsRequest) -> Generator[list[Event], None]:
    """One for each response. The request's cursor is always the last response's."""
    retries = Retries(connection)
    while True:
        try:
            with connection.transport.stream(rpc.WATCH_EVENTS, request) as responses:
                for response in responses:
                    retries.reset()
                    batch = _batch(response, request.cursor)
                    request.cursor = response.cursor
                    yield batch
            raise ProtocolError("the daemon ended the events with no reason")
        except SandtreeError as error:
            retries.after(error)


def _batch(response: pb.WatchEventsResponse, before: str) -> list[Event]:
    events = [decode(Event, event, cursor=before) for event in response.events]
    if response.missed:
        events.insert(0, decode(Event, pb.Event(), kind=EventKind.MISSED, time=datetime.now(UTC), cursor=before))
    # The response's cursor lies after all of its events, so only the last may carry it.
    if events:
        events[-1] = replace(events[-1], cursor=response.cursor)
    return events


def _flattened(first: list[Event], rest: Iterator[list[Event]]) -> Generator[Event, None]:
    for event in first:
        yield event
    for batch in rest:
        for event in batch:
            yield event
