"""Giving each waiting gang its reason, at a cost that follows the number of reasons that change."""

from collections import Counter

from oarlock.scheduler.decisions import Outcome, Reason
from oarlock.scheduler.filing import set_reason
from oarlock.scheduler.lines import Line
from oarlock.scheduler.resources import add_to
from oarlock.scheduler.snapshot import Snapshot


def judge(snapshot: Snapshot, outcome: Outcome) -> None:
    """Only as many gangs as the quota could pay for ask for more nodes. Those behind them wait on the quota."""
    ledger, changed = snapshot.ledger, snapshot.waiting.changed
    lines = [
        line
        for line in snapshot.waiting.by_key.values()
        if line.newcomers or not line.judged or (line.account.limit and line.account in changed)
    ]
    limited = {line.account for line in lines if line.account.limit}
    if limited:
        lines = [line for line in lines if line.account not in limited]
        lines += (line for line in snapshot.waiting.by_key.values() if line.account in limited)
        lines.sort(key=_order)
    promised = {account: Counter(account.staying) for account in limited}
    for line in lines:
        account, total = line.account, line.need.total
        ahead, paid = Reason.NO_ROOM if line.is_suitable(ledger) else Reason.NO_SUITABLE_NODES, len(line.by_service)
        if line.by_service[0][3].hold:
            ahead = Reason.PODS_LEAVING
        elif account.headroom(total, {}) < 1:
            ahead = Reason.EXCEEDS_QUOTA
        elif account.limit:
            paid = max(min(paid, account.headroom(total, promised[account])), 0)
            add_to(promised[account], total, paid if line.home else 0)
        _mark(snapshot, line, ahead, paid, outcome)
    changed.clear()


def _order(line: Line) -> tuple[bool, int, float]:
    """Close to the order of admission, but one that time alone doesn't change."""
    service, _, _, state = line.by_service[0]
    return not state.members, -state.gang.priority, service


def _mark(snapshot: Snapshot, line: Line, ahead: Reason, paid: int, outcome: Outcome) -> None:
    """The first `paid` gangs get `ahead`. All but newcomers were split like that before, so only the border moves."""
    entries = line.by_service
    for reason, positions in ((ahead, range(paid - 1, -1, -1)), (Reason.QUOTA, range(paid, len(entries)))):
        for position in positions:
            state = entries[position][3]
            if state.reason is reason and state not in line.newcomers:
                break
            set_reason(state, reason, outcome)
    for state in line.newcomers:
        within = paid > 0 and snapshot.waiting.of[state][1] <= entries[paid - 1]
        set_reason(state, ahead if within else Reason.QUOTA, outcome)
    line.newcomers.clear()
    line.judged = True
