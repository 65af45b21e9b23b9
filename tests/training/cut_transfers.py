"""Aborts generations while large transfers are under way. A rank that is never woken runs into the timeout."""

import threading
from datetime import timedelta

import pytest
import torch

from oarlock_workers.training.group import Group
from oarlock_workers.training.membership import membership

TIMEOUT = timedelta(seconds=60)
member, mine, theirs = membership(saves=False), torch.ones(8 << 20), torch.zeros(8 << 20)
stores = []
for turn in range(8):
    generation = member.join()
    stores.append(member.connect(generation, TIMEOUT))
    group = Group(generation, torch.device("cpu"), TIMEOUT)
    group.form(lambda: stores[-1], None)
    peer = 1 - generation.rank
    group.channel.swap({peer: [mine]}, {peer: [theirs]})
    stores[-1].set(f"ready {generation.rank}", "")
    stores[-1].wait([f"ready {peer}"])
    timer = threading.Timer(0.02 + 0.003 * turn, group.abort if turn % 2 == generation.rank else lambda: None)
    timer.start()
    with pytest.raises(RuntimeError) as ending:
        while True:
            group.channel.swap({peer: [mine]}, {peer: [theirs]})
    assert "Timed out" not in str(ending.value)
    timer.join()
    group.close()
assert theirs.all()
