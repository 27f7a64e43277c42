"""Finding the wrappers beneath a recorder whose work the buffer can redo."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import Autoreset, FrameStackObservation

from gymreplay._checks import check_int
from gymreplay._errors import InvalidInput
from gymreplay._store.layout import Tree
from gymreplay._transforms import Absorbing, Dequantize, Levels, Stack
from gymreplay._transforms.chain import BoundTransform, bind, transformed_space
from gymreplay._transforms.stack import split_frames
from gymreplay.wrappers._nested import as_bytes, value_at, with_space
from gymreplay.wrappers._observations import AbsorbingState, BitDepth, FrameStack, Quantize
from gymreplay.wrappers._wrapper_chain import passes_through, unwrap

Redoable = Stack | Dequantize | Levels | Absorbing


@dataclass(frozen=True)
class Layer:
    """A transform, and the space of what it is applied to."""

    transform: Redoable
    inner_space: gym.Space[Any]


def find_layers(env: gym.Env[Any, Any]) -> list[Layer]:
    """The layers above the first wrapper that cannot be redone, outermost first."""
    layers: list[Layer] = []
    for wrapper in unwrap(env)[0]:
        # Clearing low bits needs no redoing, and gives the same above a stack as beneath it.
        only_clears_bits = type(wrapper) is BitDepth and wrapper._transform is None
        if only_clears_bits or passes_through(wrapper):
            continue
        layer = _layer(wrapper, layers)
        if layer is None:
            break
        layers.append(layer)
    return layers


def _layer(wrapper: Any, above: Sequence[Layer]) -> Layer | None:
    transform = _transform(wrapper)
    if transform is None:
        return None
    if isinstance(transform, Stack):
        # A stack above Autoreset runs on through episode ends.
        if any(isinstance(inner, Autoreset) for inner in unwrap(wrapper.env)[0]):
            return None
        if has_stack(above):
            return None
    space = wrapper.env.observation_space
    if isinstance(wrapper, Quantize):
        space = as_bytes(space, [bound.before.path for bound in wrapper._bound])
    for layer in above:
        if isinstance(layer.transform, Levels):
            levels = list(bind(Tree("obs", layer.inner_space), [layer.transform]))
            if not _survives_rounding(transform, levels[0]):
                return None
            space = as_bytes(space, [bound.before.path for bound in levels])
    return Layer(transform, space)


def has_stack(layers: Sequence[Layer]) -> bool:
    return any(isinstance(layer.transform, Stack) for layer in layers)


def _survives_rounding(transform: Redoable, levels: BoundTransform) -> bool:
    """Only a stack can be redone on Quantize's bytes, and zero padding only if 0.0 is byte 0."""
    if not isinstance(transform, Stack):
        return False
    return transform.padding == "reset" or levels.undo(np.zeros(1))[0] == 0


def _transform(wrapper: Any) -> Redoable | None:
    """Exact types only: a subclass may do anything."""
    if type(wrapper) in (AbsorbingState, BitDepth, FrameStack, Quantize):
        transform: Redoable = wrapper._transform
        return transform
    if type(wrapper) is FrameStackObservation:
        return _gymnasium_stack(wrapper)
    return None


def _gymnasium_stack(wrapper: FrameStackObservation[Any, Any, Any]) -> Stack | None:
    tree = Tree("obs", wrapper.env.observation_space)
    if not all(leaf.fixed for leaf in tree.leaves):
        return None
    repeats_first = wrapper.padding_type == "reset"
    # Gymnasium's "zero" is not zero where the space leaves zero out.
    if not repeats_first and any(np.any(part) for part in tree.flatten(wrapper.padding_value)):
        return None
    stack = Stack(int(wrapper.stack_size), padding="reset" if repeats_first else "zero")
    return stack if _gives(stack, tree.space, wrapper.observation_space) else None


def _gives(stack: Stack, inner_space: gym.Space[Any], outer_space: gym.Space[Any]) -> bool:
    try:
        redone = transformed_space(inner_space, [stack])
    except InvalidInput:
        return False
    return _outline(redone) == _outline(outer_space)


def _outline(space: gym.Space[Any]) -> list[tuple[Any, ...]]:
    return [(leaf.path, leaf.shape, leaf.dtype) for leaf in Tree("obs", space).leaves]


def shared_layers(of_each_env: Sequence[Sequence[Layer]]) -> list[Layer]:
    """The outer layers that all sub-environments have alike."""
    shared: list[Layer] = []
    for layers in zip(*of_each_env, strict=False):
        first = layers[0]
        outline = _outline(first.inner_space)
        for other in layers[1:]:
            if other.transform != first.transform or _outline(other.inner_space) != outline:
                return shared
        shared.append(first)
    return shared


def with_claim(layers: Sequence[Layer], seen_space: gym.Space[Any], stacked: Any) -> list[Layer]:
    """`layers`, changed by what the user says about stacking."""
    if stacked is None:
        return list(layers)
    found = [layer for layer in layers if isinstance(layer.transform, Stack)]
    if stacked is False:
        return list(layers[: layers.index(found[0])] if found else layers)
    claim = stacked if isinstance(stacked, Stack) else Stack(check_int("stacked", stacked))
    if not found:
        space = layers[-1].inner_space if layers else seen_space
        return [*layers, Layer(claim, unstacked_space(claim, space))]
    actual = found[0].transform
    assert isinstance(actual, Stack)
    if actual.size != claim.size or (isinstance(stacked, Stack) and actual != claim):
        raise InvalidInput(f"stacked={stacked!r}, but the env has {actual}; leave stacked out")
    return list(layers)


def unstacked_space(stack: Stack, space: gym.Space[Any]) -> gym.Space[Any]:
    """The space of one frame of `space`."""
    inner_space = space
    for _, leaf, _ in bind(Tree("obs", space), [dataclasses.replace(stack, size=1)]):
        box = value_at(space, leaf.path)
        if not isinstance(box, spaces.Box) or not _can_split(stack, leaf.shape):
            raise InvalidInput(
                f"stacked: {leaf.name} is {box}, which is not {stack.size} frames on the "
                f"{stack.axis} axis; describe the stack with gr.Stack(size, axis=, padding=, keys=)"
            )
        low, high = split_frames(stack, box.low)[-1], split_frames(stack, box.high)[-1]
        frame = spaces.Box(np.array(low), np.array(high), dtype=leaf.dtype.type)
        inner_space = with_space(inner_space, leaf.path, frame)
    return inner_space


def _can_split(stack: Stack, shape: tuple[int, ...]) -> bool:
    if not shape:
        return False
    if stack.axis == "channels":
        return shape[0] % stack.size == 0
    return shape[0 if stack.axis == "first" else -1] == stack.size
