"""What stays when steps and episodes are evicted, worked by hand."""

import pytest
from support.counter_steps import add_counter, counter, everything, numbers

import gymreplay as gr


def test_the_oldest_step_goes_first_whatever_its_lane():
    buffer = gr.ReplayBuffer(4)
    add_counter(buffer, 1, 2, lane=1)
    add_counter(buffer, 2, 2, lane=0)
    add_counter(buffer, 1, 1, start=2, lane=1)
    assert numbers(buffer["obs"]) == [200, 201, 101, 102]


@pytest.mark.parametrize(("end", "kept"), [("terminated", []), (None, [[101]])])
def test_a_last_observation_goes_with_its_step_unless_the_next_will_start_from_it(end, kept):
    buffer = gr.ReplayBuffer(2, gr.Sequences(1, align="arrival"))
    add_counter(buffer, 1, 1, end)
    add_counter(buffer, 2, 2, lane=1)
    assert numbers(everything(buffer).obs) == [*kept, [200], [201], [202]]


def test_a_lane_that_was_evicted_whole_resumes_with_exact_stacks():
    buffer = gr.ReplayBuffer(2, transforms=[gr.Stack(4)])
    add_counter(buffer, 1, 66)
    add_counter(buffer, 2, 200, lane=1)
    add_counter(buffer, 1, 1, start=66)
    assert numbers(everything(buffer).obs) == [[163, 164, 165, 166], [396, 397, 398, 399]]


def test_max_episodes_spares_running_ones_and_drops_the_earliest_finished():
    buffer = gr.ReplayBuffer(None, max_episodes=2)
    add_counter(buffer, 1, 1, lane=0)
    add_counter(buffer, 2, 1, lane=1)
    add_counter(buffer, 3, 1, "terminated", lane=2)
    add_counter(buffer, 2, 1, "truncated", start=1, lane=1)
    add_counter(buffer, 4, 1, "terminated", lane=2)
    assert numbers(buffer["obs"]) == [100, 200, 201, 400]
    assert [numbers(buffer.episode(i)["obs"]) for i in (0, 1)] == [[200, 201, 202], [400, 401]]


def test_an_episode_that_starts_late_can_be_read_but_is_no_episodes_item():
    buffer = gr.ReplayBuffer(10)
    buffer.add(counter(102), 0, 1.0, counter(103), True, False, step=2)
    assert (buffer.stats.episodes, buffer.count(gr.Episodes())) == (1, 0)
    assert numbers(buffer.episode(0)["obs"]) == [102, 103]


def test_no_window_runs_from_copied_steps_into_the_next_user_of_their_lane():
    other, buffer = gr.ReplayBuffer(10), gr.ReplayBuffer(10, gr.Sequences(2))
    add_counter(other, 1, 2, "terminated")
    buffer.extend(other)
    buffer.add_episode([counter(200), counter(201)], [0], [1.0], terminated=True)
    assert numbers(everything(buffer).obs) == [[100, 101]]
