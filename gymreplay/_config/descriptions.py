"""What an editor says about the arguments that a config passes on to our classes and presets."""

from collections.abc import Callable
from typing import Any

# By argument, or by Owner.argument where owners differ.
_MEANINGS = {
    # Views
    "Transitions.n_step": "Sum this many discounted rewards; next_obs is as many steps on.",
    "Unrolls.n_step": "A value target sums this many rewards, then adds the stored value.",
    "gamma": "The discount for each step.",
    "length": "Steps in a sequence.",
    "boundary": "At an episode's end a sequence runs on (cross), is not drawn (within), or is "
    "filled with masked zeros (pad).",
    "time_major": "Put time before the batch axis.",
    "burn_in": "Put this many earlier steps in front, to warm up a recurrent state.",
    "stride": "Start sequences only at steps whose number this divides.",
    "align": "Pair an observation with the action taken on it (action), or with the action and "
    "reward that led to it (arrival).",
    "next_obs": "Also give next_obs. Not with align: arrival.",
    "max_length": "Pad episodes to this many steps; a longer one gives a random stretch. By "
    "default, the batch's longest.",
    "unroll": "Steps to unroll after the root.",
    "policy": "The extra that holds the search policy.",
    "value": "The extra that holds the search value.",
    "by": "Draw a step uniformly, or an episode and then a step in it.",
    "all_obs": "Give the observation of every unrolled step, not only the root's.",
    # Priorities
    "alpha": "How much priorities count: from 0, uniform, to 1, in proportion.",
    "beta": "How much importance weights correct for them: from 0, not at all, to 1, fully.",
    "eps": "Added to each priority, so that an item of priority 0 can be drawn.",
    "normalize": "Divide weights by the largest in the batch, or in the buffer.",
    # Wrappers and transforms
    "keys": "Which entries of a Dict observation (a/b reaches inside); by default all that suit.",
    "bits": "Bits kept of each pixel, from 1 to 8.",
    "dequantize": "Give floats in [-0.5, 0.5) with uniform noise; false gives bytes.",
    "FrameStack.size": "Observations in a stack.",
    "Stack.size": "Observations in a stack.",
    "axis": "Stack on a new first axis, on a new last one, or along the channels: (k*C, H, W).",
    "padding": "What stands before an episode's start: its reset observation, or zero.",
    "size": "A frame's [height, width], or one number for both.",
    "grayscale": "Grey frames in place of colour.",
    "Quantize.low": "The value of the lowest level; anything below is clipped.",
    "Quantize.high": "The value of the highest level; anything above is clipped.",
    "ClipReward.low": "The lowest reward in a batch, before any n-step sum.",
    "ClipReward.high": "The highest reward in a batch, before any n-step sum.",
    "pad": "The largest shift, in pixels.",
    "channels_last": "Whether images are (H, W, C); by default it is told from their shape.",
    # Presets
    "frame_skip": "Frames that a step lasts; the last two are max-pooled.",
    "noop_max": "A game starts with 1 to this many no-ops; 0 for none.",
    "stack": "Frames in an observation, on a new first axis; 1 for no such axis.",
    "terminal_on_life_loss": "End an episode at each lost life; the next carries the game on.",
    "max_episode_steps": "Truncate episodes after this many of the agent's steps.",
    "pixels": "Observe frames; false gives the state as one vector.",
    "action_repeat": "Steps that an action lasts. By default cartpole 8, ball_in_cup 6, reacher "
    "and cheetah 4, others 2.",
    "camera_id": "A camera's number or name. By default 0, and 2 for the quadruped.",
}


def meaning(owner: Callable[..., Any], argument: str) -> str | None:
    return _MEANINGS.get(f"{owner.__name__}.{argument}", _MEANINGS.get(argument))
