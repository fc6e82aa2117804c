"""The latest step and its update, in words and numbers."""

from typing import Any, NamedTuple

import numpy as np

from sb3_ext.pictures.agent_view import AgentView, Tables


class Move(NamedTuple):
    """A step of the env that the viewer follows. After the end of an episode, `state` is the next one's first."""

    timestep: int
    action: int
    reward: float
    done: bool
    state: int


def _number(number: float, alone: bool = True) -> str:
    text = f"{number:z.4g}"
    return text if alone or number >= 0 else f"({text})"


def _action_name(view: AgentView, action: int) -> str:
    names, move = view.world.actions, view.moves[action]
    return names[move] if move < len(names) else f"action {action}"


def describe_move(view: AgentView, move: Move) -> list[str]:
    outcome = "The episode ends." if move.done else f"Now in {view.world.name(move.state)}."
    return [f"Chose {_action_name(view, move.action)}, reward {_number(move.reward)}. {outcome}"]


def describe_update(view: AgentView, move: Move) -> tuple[list[str], int | None]:
    """For a tabular learner. Also returns the state that was updated."""
    model = view.model
    if (update := model.last_update) is None:
        return ["No update at this step."], None
    state = update.state if view.copy.is_plain else None
    place = f"state {update.state}" if state is None else view.world.name(state)
    letter, place = ("V", place) if update.action is None else ("Q", f"{place}, {_action_name(view, update.action)}")
    target, old = _number(update.target), _number(update.old)
    plans = getattr(model, "planning_steps", 0) > 0
    looks_further = model.BY_EPISODE or getattr(model, "n_steps", 1) > 1 or plans
    if not looks_further and update.action in (move.action, None) and model.gamma and model.n_envs == 1:
        ahead = (update.target - move.reward) / model.gamma
        ahead *= abs(ahead) > 1e-6 * abs(move.reward)  # A callback gets the reward in single precision.
        target = f"{_number(move.reward)} + {model.gamma:g} × {_number(ahead, False)} = {target}"
    change = f"{_number(update.step_size)} × ({_number(update.target)} − {_number(update.old, False)})"
    heading = f"{'Last update' if plans else 'Update'} of {letter} in {place}:"
    lines = [heading, f"target = {target}", f"{letter} ← {letter} + α × (target − {letter})"]
    return [*lines, f"    = {old} + {change}", f"    = {_number(update.new)}"], state


def describe_change(view: AgentView, before: Tables, after: Tables) -> tuple[list[str], int | None]:
    """For any agent: what moved most between two looks, and in which state."""
    old, new = before.get("values", np.zeros(1)), after.get("values", np.zeros(1))
    with np.errstate(invalid="ignore"):
        changes: Any = np.nan_to_num(np.abs(new - old)) * view.world.playable
    if not changes.any():
        return ["No value changed."], None
    state, switched = int(changes.argmax()), (before["policy"].argmax(1) != after["policy"].argmax(1))
    return [
        f"Values that changed: {np.count_nonzero(changes):,}",
        f"The largest change, in {view.world.name(state)}:",
        f"    from {_number(old[state])} to {_number(new[state])}",
        f"States with a new best action: {np.count_nonzero(switched & view.world.playable):,}",
    ], state
