"""Sets a stack's detected mode, and loads the state of the agent that acts in it."""

from contextlib import suppress
from operator import attrgetter, methodcaller
from typing import Any
from weakref import ref

import gymnasium as gym
from gymnasium.vector import VectorEnv
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm

from effectwrap.core.component import AgentInfo, Mode
from effectwrap.core.memory import mark_disposable
from effectwrap.core.types import Action, Layer, Observation
from effectwrap.sb3.agent_state import AgentState, RepresentationError, get_owners, get_statuses
from effectwrap.sb3.hindsight import add_bonus_to_relabeling
from effectwrap.sb3.hooks import attach_state, get_agent_state, get_policy
from effectwrap.sb3.mode.loops import Loop, find_loop
from effectwrap.sb3.mode.predictions import PredictionMatcher
from effectwrap.sb3.mode.validation import validate_loop
from effectwrap.wrappers.stack.mode import Revision, apply_mode
from effectwrap.wrappers.stack.traversal import has_reward_component, is_reachable, visit


class ModeDetector:
    """The `StackObserver` of one root. Only an agent that acts in that stack affects it."""

    def __init__(self) -> None:
        self._matcher: PredictionMatcher | None = None
        self._mode: Mode = "auto"
        self._is_training_requested = False
        self._mode_revision = -1
        self._training_run: tuple[Any, ...] = ()
        self._verified: tuple[Any, ...] = ()
        """The agent whose representation the stack was last seen to have, and when."""

    def before_reset(self, env: Layer) -> None:
        self._get_matcher(env).reset()
        self._verified, loop = (), find_loop(env)
        self._apply_mode(env, loop.mode)
        if loop.mode != "auto":
            validate_loop(loop, env)
        if loop.mode == "eval" and get_policy(loop.agent) is not None:
            _load_for_stateless_agent(loop.agent, env)
        self._follow_loop(env, loop)

    def before_step(self, env: Layer, actions: Action) -> None:
        loop = find_loop(env)
        if (mode := loop.mode) != "auto":
            self._apply_mode(env, mode)
        if not self._follow_loop(env, loop):
            actors, readers, is_late = self._get_matcher(env).find_agents(actions)
            if actors or readers:
                self._apply_mode(env, self._mode)
                self._follow_predictions(env, actors, readers, is_late)
            if any(not actor.is_provisional for actor in actors):
                mode = "eval"
        self._apply_mode(env, mode)

    def after_call(self, env: Layer, observations: Observation, *, is_root: bool) -> None:
        self._get_matcher(env).publish(observations, is_exact=is_root)

    def before_close(self, env: Layer) -> None:
        if is_reachable(env):
            with suppress(EOFError, OSError):  # an interrupt ends the workers first
                for owner in get_owners(env):
                    owner.unbind()
                    mark_disposable(owner)

    def _get_matcher(self, env: Any) -> PredictionMatcher:
        if self._matcher is None:
            is_single = isinstance(env, gym.Env) and not isinstance(env, VectorEnv)
            num_envs = 1 if is_single else env.num_envs
            self._matcher = PredictionMatcher(num_envs, bool(get_statuses(env)))
        return self._matcher

    def _apply_mode(self, env: Layer, mode: Mode) -> None:
        if (mode, Revision.count) != (self._mode, self._mode_revision):
            apply_mode(env, "detected_mode", mode)
            self._is_training_requested = "train" in visit(env, attrgetter("requested_mode"))
            self._mode, self._mode_revision = mode, Revision.count

    def _follow_loop(self, env: Layer, loop: Loop) -> bool:
        """Load the state of the loop's agent. Returns False if the loop names no such agent."""
        state = get_agent_state(loop.agent)
        if loop.mode == "train":
            state = state or attach_state(AgentState(model=loop.agent), loop.agent)
            state.record_training_step(loop.env)
            run = ref(loop.agent), loop.agent.start_time, Revision.count
            if self._training_run != run:
                self._training_run = run
                _configure_for_model(loop.agent, loop.env)
        elif state:
            self._load_agent(env, state, has_acted=False)
        return state is not None

    def _follow_predictions(
        self, env: Layer, actors: list[AgentState], readers: list[AgentState], is_late: bool
    ) -> None:
        if any(self._is_verified(agent) for agent in actors):
            actors = [self._verified[0]()]
        elif len(actors) > 1:
            actors = [agent for agent in actors if agent.is_loaded_in(env)][:1] or actors
            if len({tuple(agent.get_identities()) for agent in actors}) > 1:
                raise RepresentationError(
                    "Several agents may have chosen this action, and each has a representation of "
                    "its own. Run the agent inside `with effectwrap.evaluating(env, model):`."
                )
        for agent in actors[:1] or [reader for reader in readers if reader.has_representation]:
            # An earlier state of the agent's own is no error, if it has learned in mid-episode.
            is_new = not self._verified or self._verified[0]() is not agent
            # Without proof that its action is being used, nothing may be loaded for an agent.
            if is_new and (is_late or not actors) and not agent.is_loaded_in(env):
                raise agent.create_mismatch_error(env)
            self._load_agent(env, agent, has_acted=is_new)

    def _is_verified(self, agent: AgentState) -> bool:
        return self._verified == (ref(agent), agent.version, Revision.count)

    def _load_agent(self, env: Layer, agent: AgentState, *, has_acted: bool) -> None:
        if not self._is_verified(agent):
            agent.load_representation(env, has_acted=has_acted)
        if self._is_training_requested:
            is_new = agent.bound_env is not env
            agent.record_training_step(env)
            if is_new and agent.model:
                _configure_for_model(agent.model, env)
        self._verified = ref(agent), agent.version, Revision.count


def _configure_for_model(model: BaseAlgorithm, env: Any) -> None:
    buffer: Any = getattr(model, "replay_buffer", None)
    relabels_rewards = isinstance(buffer, HerReplayBuffer) and has_reward_component(env)
    maximizes_entropy = hasattr(model, "ent_coef_optimizer")
    info = AgentInfo(getattr(model, "gamma", None), relabels_rewards, maximizes_entropy)
    visit(env, methodcaller("on_training_start", info))
    if relabels_rewards:
        add_bonus_to_relabeling(buffer, env)


def _load_for_stateless_agent(agent: Any, env: Layer) -> None:
    """Evaluate an agent that has no state of its own on the user's representation, or its env's."""
    state, statuses = get_agent_state(agent), get_statuses(env)
    is_user_provided = any(status.identity and status.source != "agent" for status in statuses)
    if not statuses or is_user_provided or (state and not state.is_provisional):
        return
    model = state.model if state else agent if isinstance(agent, BaseAlgorithm) else None
    if (state := state or AgentState(model=model)).get_identities():
        state.load_representation(env)
    elif model is None or _has_learned(model):
        raise RepresentationError(
            "This agent does not hold the representation that it was trained on, and this env's "
            "CausalRepWrapper has not been given it. Call effectwrap.load(env, path) first."
        )


def _has_learned(model: BaseAlgorithm) -> bool:
    optimizers = (getattr(module, "optimizer", None) for module in model.policy.modules())
    return bool(model.num_timesteps) or any(getattr(each, "state", None) for each in optimizers)
