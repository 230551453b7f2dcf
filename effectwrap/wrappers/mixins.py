"""What the three forms of the bonus, and of the representation, have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar

from effectwrap.causalcf.representation import Representation
from effectwrap.causalcf.settings import RepresentationSettings
from effectwrap.cen.explanation import Explanation
from effectwrap.core.types import Action, Array, Layer, Observation
from effectwrap.exploration.bonus import Bonus
from effectwrap.exploration.settings import BonusSettings
from effectwrap.wrappers.base import BaseWrapper
from effectwrap.wrappers.stack.validation import find_transforms


class BonusMixin(BaseWrapper):
    """The methods of every `ControlledEffectBonus`."""

    component_class: ClassVar[type[Bonus]] = Bonus
    settings_class = BonusSettings
    component: Bonus

    def explain(self, obs: Observation, action: Action, next_obs: Observation) -> Explanation:
        """Split a transition into what this action controlled and what was normal.

        It changes no state, and knows nothing of earlier actions. Batches give batches.

        Args:
            obs: An observation, or a batch or list of them.
            action: The action that was taken there.
            next_obs: The observation that followed.

        Raises:
            ValueError: The observations do not fit the space, or the batches differ in length.
            RuntimeError: There is no network, since `blame` is "none".

        Examples:
            >>> from effectwrap import ControlledEffectBonus, make
            >>> env = ControlledEffectBonus(make("KeyDoor"))
            >>> env.explain(env.reset(seed=0)[0], 2, env.step(2)[0]).mask.shape
            (6, 12, 15)
        """
        return self.component.explain(obs, action, next_obs)

    def clear_counts(self) -> None:
        """Prepare for a new task: keep CEN, and reset the novelty and the reward statistics."""
        self.component.clear_counts()


class RepresentationMixin(BaseWrapper):
    """The methods of every `CausalRepWrapper`."""

    component_class = Representation
    settings_class = RepresentationSettings
    component: Representation

    def predict(
        self, actions: Sequence[Action], observation: Observation = None, *, env: int = 0
    ) -> Array:
        """Forecast (steps, features) under the dynamics of the episode so far, without stepping.

        For a flat observation, the features are its own values.

        Args:
            actions: The actions to roll out.
            observation: Where to start. The default is the latest observation.
            env: The index of the env, in a vector form.

        Raises:
            ValueError: No episode is in progress, or there are no actions.
            RuntimeError: The wrapper has learned nothing yet.

        Examples:
            >>> from effectwrap import CausalRepWrapper, collect, make
            >>> _ = collect(env := CausalRepWrapper(make("Pendulum-v1")), 50, progress=False)
            >>> env.predict([[2.0]] * 8).shape
            (8, 3)
        """
        return self.component.predict(env, actions, observation)

    def estimate_variables(self, *, env: int = 0) -> dict[str, tuple[Any, Any]]:
        """Return `{name: (mean, standard deviation)}` for this episode, in each variable's units.

        Args:
            env: The index of the env, in a vector form.

        Raises:
            RuntimeError: `fit_estimator` was not called, or the weights have changed since.
        """
        return self.component.estimate_variables(env)

    def get_anomaly_score(self, *, env: int = 0) -> float:
        """Return a number that is higher the less the last 32 steps fit the trained model.

        Args:
            env: The index of the env, in a vector form.

        Raises:
            RuntimeError: The wrapper has learned nothing yet.
        """
        return self.component.get_anomaly_score(env)

    def attach(self, outer_layers: Sequence[Layer]) -> None:
        super().attach(outer_layers)
        self.component.outer_transforms = find_transforms(outer_layers)

    def _build_component(self, env: Layer, settings: Any) -> Any:
        representation = super()._build_component(env, settings)
        representation.initial_identity = representation.identity
        return representation
