from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock_workers.router.policy import COLD_ADAPTER_COST, Demand, choose


@dataclass(frozen=True, eq=False)
class Replica:
    pool: str = "decode"
    revision: str = "r1"
    load: int = 0
    warm: bool = False
    last_chosen: int = 0

    def holds(self, adapter):
        return self.warm


replicas = st.builds(
    Replica, st.sampled_from(["prefill", "decode"]), st.sampled_from(["r1", "r2"]), st.integers(0, 20), st.booleans()
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(replicas, st.booleans()), max_size=8), st.sampled_from([None, "a"]), st.booleans())
def test_a_route_exists_whenever_it_can_and_keeps_to_one_revision(fleet, adapter, splittable):
    usable = [replica for replica, avoided in fleet if not avoided]
    avoid = {replica for replica, avoided in fleet if avoided}
    route = choose([replica for replica, _ in fleet], Demand(adapter, splittable), avoid)
    decodes = [replica for replica in usable if replica.pool == "decode"]
    if route is None:
        assert not decodes
        return
    assert route.decode in decodes
    assert route.decode.load <= min(each.load for each in decodes) + (COLD_ADAPTER_COST if adapter else 0)
    partners = [each for each in usable if each.pool == "prefill" and each.revision == route.decode.revision]
    assert route.prefill in (partners if splittable and partners else [None])


def test_a_hot_adapter_spreads_only_once_its_engine_is_much_busier():
    cold = Replica()
    for load, spreads in ((COLD_ADAPTER_COST - 1, False), (COLD_ADAPTER_COST + 1, True)):
        assert (choose([Replica(load=load, warm=True), cold], Demand("a", True)).decode is cold) == spreads
