"""Which shard a new recorder gets. tests/cluster has the same with a recorder that is killed."""

from gymreplay.distributed._registry import Leases


def test_recorders_that_start_together_are_spread_by_their_envs():
    leases, nothing = Leases([5, 0, 0]), {0: {}, 1: {}, 2: {}}
    taken = [leases.take(count, nothing) for count in (4, 1, 1, 1, 1)]
    assert taken == [
        (1, range(4)),
        (2, range(1)),
        (0, range(5, 6)),
        (2, range(1, 2)),
        (0, range(6, 7)),
    ]


def test_a_replacement_gets_the_shard_of_the_recorder_that_has_just_fallen_silent():
    leases = Leases([0, 0])
    assert [leases.take(1, {})[0] for _ in range(2)] == [0, 1]
    assert leases.take(1, {0: {0: 0.1}, 1: {0: 2.0}}) == (1, range(1, 2))
    # The dead one no longer counts, so the shards are level, and it hides no later death.
    assert leases.take(1, {0: {0: 2.0}, 1: {0: 500.0, 1: 0.1}}) == (0, range(1, 2))
    assert leases.open_lanes(1) == [0, 1]  # It may only have paused.


def test_a_recorder_that_never_steps_stops_counting_but_not_while_its_shard_is_away():
    now = [0.0]
    leases = Leases([0, 0], clock=lambda: now[0])
    assert [leases.take(count, {})[0] for count in (8, 1)] == [0, 1]
    now[0] = 1000.0
    assert leases.take(1, {1: {0: 0.1}})[0] == 1
    assert leases.take(1, {0: {}, 1: {0: 0.1, 1: 0.1}})[0] == 0
