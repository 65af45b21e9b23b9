"""One scheduling cycle: from a snapshot and the time to decisions.

The cycle enters its own decisions in the snapshot, so that the next one counts them whether or not they have
reached the cluster. The same snapshot and time always give the same outcome.
"""

import math

from oarlock.scheduler.admission import admit
from oarlock.scheduler.decisions import Outcome
from oarlock.scheduler.filing import file_gangs, ring_timers, waiting_need
from oarlock.scheduler.growth import grow, rebalance
from oarlock.scheduler.lines import Line
from oarlock.scheduler.nodes import ALL
from oarlock.scheduler.reservations import reserve
from oarlock.scheduler.snapshot import Snapshot
from oarlock.scheduler.verdicts import judge

_MOST_ROUNDS = 8
"""A round can free more than it uses, as when a large gang is paused for a small one. Then another follows."""
_RETRY_RESTRAINED = 10.0
"""A line that a budget or a fair share held back can't tell which change matters, so it looks everywhere, seldom."""
_TICK = 0.001
"""Keeps rounding from waking a cycle just before its reason."""


def cycle(snapshot: Snapshot, now: float) -> Outcome:
    outcome = Outcome()
    ring_timers(snapshot, now)
    file_gangs(snapshot, now, outcome)
    for _ in range(_MOST_ROUNDS):
        _spread_news(snapshot, now)
        reserve(snapshot, now)
        file_gangs(snapshot, now, outcome)
        admit(snapshot, _worth_trying(snapshot, now), now, outcome)
        if not _has_news(snapshot):
            break
    if snapshot.growing.by_key:
        grow(snapshot, now, outcome)
        rebalance(snapshot, now, outcome)
    _settle_accounts(snapshot, now)
    judge(snapshot, outcome)
    outcome.wake_at = _wake_at(snapshot, now)
    return outcome


def _spread_news(snapshot: Snapshot, now: float) -> None:
    """Tell each line which nodes changed since it last looked."""
    ledger = snapshot.ledger
    eased = {account for account in ledger.charged if account.eased}
    _settle_accounts(snapshot, now)
    freed, touched, version = ledger.freed, ledger.freed | ledger.touched, ledger.index.version
    reshaped, ledger.freed, ledger.touched, ledger.reshaped = ledger.reshaped, 0, 0, 0
    for line in snapshot.waiting.by_key.values():
        if line.version != version:
            line.need, line.version = waiting_need(snapshot, line.by_wait[0][3]), version
            line.focus |= freed
            if not line.home or line.home & reshaped:
                line.home, line.judged = None, False
        if touched and line.retry_at < math.inf:
            line.retry_at = min(line.retry_at, now + _RETRY_RESTRAINED)
        if line.retry_at <= now:
            line.retry_at, line.focus, line.surveys, line.exhausted = math.inf, ALL, None, False
        line.focus |= freed & line.need.scope
        line.touched, line.eased = touched, line.account in eased
        for survey in line.surveys or ():
            survey.known &= ~touched
    for line in list(snapshot.growing.by_key.values()):
        line.focus |= ALL if line.account in eased else freed & line.need.scope
        if line.version != version:
            for *_, state in list(line.by_service):
                snapshot.growing.leave(state)
                snapshot.dirty[state] = None
    if touched and snapshot.growing.by_key:
        snapshot.rebalance_at = min(snapshot.rebalance_at, now + snapshot.policy.resize_cooldown)
    for account in eased:
        account.eased = False


def _settle_accounts(snapshot: Snapshot, now: float) -> None:
    ledger = snapshot.ledger
    for account in ledger.charged:
        snapshot.waiting.changed[account] = None
        if snapshot.accounts.named:
            account.settle(now)
        borrowing = account.borrows() if account.queue.guaranteed else True
        if borrowing and not account.was_borrowing:
            for group in snapshot.victims.groups.values():
                ledger.freed |= group.mask if group.standing.account is account else 0
        account.was_borrowing = borrowing
    ledger.charged = {account: None for account in ledger.charged if account.eased}


def _worth_trying(snapshot: Snapshot, now: float) -> list[Line]:
    """The lines whose last failure the news could have overturned."""
    if not snapshot.waiting.by_key:
        return []
    overdue_since = now - snapshot.policy.overdue_after
    exposed: dict[int, int] = {}
    lines = []
    for line in snapshot.waiting.by_key.values():
        since, _, _, oldest = line.by_wait[0]
        worth: object
        if oldest.hold:
            worth = _gained_room(snapshot, line) or line.eased or (line.focus | line.touched) & oldest.hold.mask
        elif line.newcomers or (since <= overdue_since) != line.overdue:
            worth = True
        elif line.focus or line.eased:
            priority = oldest.gang.priority
            if priority not in exposed:
                exposed[priority] = snapshot.victims.exposed_to(priority)
            worth = (
                (ALL if line.account.limit else line.focus) & exposed[priority]
                or _gained_room(snapshot, line)
                or (line.eased and line.account.limit)
                or line.account.guarantees(line.need.total)
            )
            line.focus = line.focus if worth else 0
        else:
            continue
        line.overdue = since <= overdue_since
        if worth:
            lines.append(line)
    return lines


def _gained_room(snapshot: Snapshot, line: Line) -> bool:
    if not line.focus:
        return False
    return line.focus == ALL or any(
        line.focus & snapshot.ledger.soon.fitting(want.requests) for want in line.need.wants
    )


def _has_news(snapshot: Snapshot) -> bool:
    ledger = snapshot.ledger
    if not snapshot.waiting.by_key and not snapshot.growing.by_key:
        return False
    return bool(ledger.freed) or any(account.eased for account in ledger.charged)


def _wake_at(snapshot: Snapshot, now: float) -> float | None:
    policy = snapshot.policy
    wake_at = snapshot.alarms.earliest()
    if snapshot.growing.by_key:
        wake_at = min(wake_at, snapshot.rebalance_at, snapshot.exits.earliest())
    if snapshot.waiting.by_key:
        wake_at = min(wake_at, snapshot.ageing.earliest(), snapshot.exits.earliest())
    for line in snapshot.waiting.by_key.values():
        since = line.by_wait[0][0]
        for wait in (policy.reserve_after, policy.overdue_after):
            if since > now - wait:
                wake_at = min(wake_at, since + wait + _TICK)
        if line.retry_at < wake_at:
            wake_at = line.retry_at
    for earmark in snapshot.earmarks.values():
        wake_at = min(wake_at, earmark.until)
    if _has_news(snapshot):
        return now
    return wake_at if wake_at < math.inf else None
