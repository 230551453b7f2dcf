"""The thesis's recipe: an agent under interventions, with a constant representation."""

import json
import shutil
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecMonitor,
    VecNormalize,
)
from tqdm.auto import tqdm

from effectwrap.checkpoint.files import read_checkpoint, write_atomically
from effectwrap.config.fields import Settings, define_setting, parse_fields
from effectwrap.config.parsing import Integer, Nullable, OneOf, parse_boolean, parse_path
from effectwrap.core.types import Env, PathLike
from effectwrap.envs.causalworld.actors import load_actor
from effectwrap.envs.causalworld.tasks import TASKS
from effectwrap.envs.registry import make
from effectwrap.interventions.stages import Stage
from effectwrap.interventions.variables import Variable
from effectwrap.sb3.callback import SUFFIX
from effectwrap.sb3.fine_tuning import warm_start
from effectwrap.sb3.wrappers import VecCausalRep
from effectwrap.state.persistence import load, save
from effectwrap.thesis.counterfactual import train_counterfactual
from effectwrap.thesis.presets import PRESETS
from effectwrap.wrappers.curriculum import InterventionCurriculum
from effectwrap.wrappers.stack.persistence import load_state_dicts
from effectwrap.wrappers.stack.traversal import get_components

VARIANTS = ("no_intervene", "intervene", "counterfactual", "iterated")
RANDOMIZED, INFERRED = "randomized", "inferred"
"""Variants not in the thesis: block, goal and physics are sampled, and "inferred" adds the
default representation."""
_LAYOUT_VARIABLES = ("goal_position", "block_position", "block_size")
_LAYOUT_PERIOD = 4  # episodes; the first keeps the default layout, which no range would sample
REPRESENTATION_SIZE = 32
_FROM_PRESET: Any = None
_PPO_ENV_COUNT = 8
_MODEL_FILE, _REPLAY_FILE, _STATE_FILE = "model.zip", "replay.pkl", f"model{SUFFIX}"
_STATISTICS_FILE = "vecnormalize.pkl"


@dataclass(frozen=True)
class Recipe(Settings):
    """A training run's configuration. The defaults are the thesis's, which take about a day."""

    task: str = define_setting("Pushing", OneOf(*TASKS))
    variant: str = define_setting("iterated", OneOf(*VARIANTS, RANDOMIZED, INFERRED))
    """`RANDOMIZED`, `INFERRED`, or one of `VARIANTS`, each of which extends the previous one."""
    agent: str = define_setting("SAC", OneOf("SAC", "PPO"))
    """"SAC" learns from scratch, with Table 3.2. "PPO" fine-tunes the pretrained actor."""
    steps: int = define_setting(_FROM_PRESET, Integer(1))
    period: int = define_setting(_FROM_PRESET, Integer(1))
    """Steps between checkpoints, and between refreshes of the representation."""
    refresh_from: int = define_setting(_FROM_PRESET, Integer())
    pairs: int = define_setting(600, Integer(1))
    """The number of counterfactual pairs in pretraining, and in each refresh."""
    updates: int = define_setting(600, Integer(1))
    transfer_from: str | None = define_setting(None, Nullable(parse_path))
    """A checkpoint whose representation, from any task, is used instead of training one."""
    seed: int = define_setting(0, Integer(0, 2**31))
    preset: str = "thesis"
    """Or "cpu" (an hour or two). Sets the defaults of `steps`, `period` and `refresh_from`."""

    def __post_init__(self) -> None:
        parse_fields(self, preset=OneOf(*PRESETS))
        for name in ("steps", "period", "refresh_from"):
            if getattr(self, name) is _FROM_PRESET:
                object.__setattr__(self, name, getattr(PRESETS[self.preset], name))
        super().__post_init__()
        if self.transfer_from and not (self.has_constant or self.variant == INFERRED):
            raise ValueError(
                "transfer_from needs variant 'counterfactual', 'iterated' or 'inferred', not "
                f"{self.variant!r}."
            )
        if self.agent == "PPO" and self.preset != "thesis":
            raise ValueError(f"agent='PPO' needs the preset 'thesis', not {self.preset!r}.")

    @property
    def has_constant(self) -> bool:
        """Whether the thesis's constant representation is appended."""
        return self.variant in VARIANTS[2:]

    def make_task(self, **options: Any) -> Env:
        """Create the env on which to evaluate this recipe's agent. `options` go to `make`."""
        return make(self.task, **PRESETS[self.preset].task_options | options)

    def shrunk(self, factor: int) -> "Recipe":
        """Return this recipe with every budget divided by `factor`."""
        factor, values = Integer(1)("factor", factor), asdict(self)
        for name in ("steps", "period", "refresh_from", "pairs", "updates"):
            values[name] = max(values[name] // factor, 1)
        return Recipe(**values)


def train(
    recipe: Recipe, folder: PathLike, *, parallel: bool = False, progress: bool = True
) -> SAC | PPO:
    """Train an agent by `recipe`, or resume from its latest checkpoint, and return it.

    Args:
        recipe: The task, the variant and the budget.
        folder: The checkpoint directory. A resumed run gives the same result as a continuous one.
        parallel: Whether each env has its own process. It does not change the result.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: `folder` contains anything other than a run of this recipe.

    Examples:
        >>> train(Recipe(variant="no_intervene", steps=10), "run", progress=False).num_timesteps
        10
    """
    parallel = parse_boolean("parallel", parallel)
    root = _prepare_directory(Path(folder).expanduser(), recipe)
    env, latest_step = _build_env(recipe, parallel), _find_latest_step(root)
    if latest_step:
        model = _load_model(recipe, env, root / str(latest_step))
    else:
        model = _create_model(recipe, env, progress)
    with tqdm(None, recipe.variant, recipe.steps, initial=latest_step, disable=not progress) as bar:
        for start in range(latest_step, recipe.steps, recipe.period):
            seed = int(np.random.default_rng([recipe.seed, start]).integers(2**31))
            if recipe.variant == "iterated" and start >= recipe.refresh_from:
                train_counterfactual(
                    env, model, recipe.pairs, recipe.updates, seed=seed, progress=False
                )
            # Reseeding and resetting make each period depend only on the previous checkpoint.
            model.set_env(env, force_reset=True)
            model.set_random_seed(seed)
            if (preset := PRESETS[recipe.preset]).anneals_learning_rate:
                rate = preset.sac_options["learning_rate"] * (1 - start / recipe.steps)
                model.lr_schedule = partial(get_constant_rate, rate)
            stop = min(start + recipe.period, recipe.steps)
            csv_lines = ["step,return,fractional_success\n"]
            callback = partial(_record_progress, bar, csv_lines)
            model.learn(stop - model.num_timesteps, callback, reset_num_timesteps=False)
            _save_checkpoint(model, env, csv_lines, root, stop)
    return model


def representation_of(folder: PathLike) -> Path:
    """Return the path of a run's latest representation, for `transfer_from`."""
    root = Path(folder).expanduser()
    if not (latest_step := _find_latest_step(root)):
        raise FileNotFoundError(f"{root} contains no checkpoint. Train a recipe there first.")
    return root / str(latest_step) / _STATE_FILE


def _record_progress(bar: Any, csv_lines: list[str], local_vars: dict[str, Any], _: object) -> bool:
    """Update `bar`, and append a line for each finished episode, as an SB3 callback."""
    step = local_vars["self"].num_timesteps
    bar.update(min(step, bar.total) - bar.n)
    for info in local_vars["infos"]:
        if "episode" in info:
            success = f"{info['fractional_success']:.3f}"
            csv_lines.append(f"{step},{info['episode']['r']:.3f},{success}\n")
            bar.set_postfix(success=success, refresh=False)
    return True


def _prepare_directory(root: Path, recipe: Recipe) -> Path:
    """Write `recipe.json` to an empty `root`, or check that it matches `recipe`."""
    recipe_path = root / "recipe.json"
    if recipe_path.exists():
        saved = {"preset": "thesis"} | json.loads(recipe_path.read_bytes())
        for name, value in asdict(recipe).items():
            if saved.get(name) != value:
                raise ValueError(
                    f"{root} contains a run with {name}={saved.get(name)!r}, not {value!r}. Pass "
                    "that value to resume it, or use another directory."
                )
    elif any(root.glob("[!.]*")):
        raise ValueError(f"{root} contains other files. Use an empty directory.")
    else:
        write_atomically(recipe_path, json.dumps(asdict(recipe), indent=1).encode())
    return root


def _build_curriculum(recipe: Recipe) -> Env:
    preset = PRESETS[recipe.preset]
    task = recipe.make_task(**preset.training_options | preset.options_by_task.get(recipe.task, {}))
    if recipe.variant in VARIANTS:
        return InterventionCurriculum(task, "none" if recipe.variant == VARIANTS[0] else "goal")
    declared = {variable.name: variable for variable in task.get_wrapper_attr("causal_variables")}
    if "block_position" in declared and not TASKS[recipe.task].block_spaces:
        declared["block_position"] = _lower_to_floor(declared["block_position"])
    layout = [declared[name] for name in _LAYOUT_VARIABLES if name in declared]
    rotations = ["goal", *declared.keys() & {"block_yaw"}]
    stages = [
        *(Stage(layout, start=start, every=_LAYOUT_PERIOD) for start in range(1, _LAYOUT_PERIOD)),
        Stage(rotations, start=1, every=_LAYOUT_PERIOD),
        Stage("hidden"),
        # Space A's links are far lighter than the default ones, which training must also cover.
        Stage("link_mass", every=3),
    ]
    return InterventionCurriculum(task, stages)


def _lower_to_floor(position: Variable) -> Variable:
    """Fix the height at its minimum, since a fall would add noise to the reward for lifting."""
    low, high = map(np.array, position.range("A"))
    high[..., 2] = low[..., 2]
    return Variable(position.name, (low, high))


def _build_env(recipe: Recipe, parallel: bool) -> VecEnv:
    preset = PRESETS[recipe.preset]
    env_count = _PPO_ENV_COUNT if recipe.agent == "PPO" else preset.env_count
    vectorize = SubprocVecEnv if parallel else DummyVecEnv
    env: VecEnv = VecMonitor(vectorize([partial(_build_curriculum, recipe)] * env_count))
    if recipe.has_constant:
        env = VecCausalRep(
            env, mode="constant", size=REPRESENTATION_SIZE, frozen=True, seed=recipe.seed
        )
    elif recipe.variant == INFERRED:
        env = VecCausalRep(env, frozen=bool(recipe.transfer_from), seed=recipe.seed)
    return preset.apply_normalization(env)


def _create_model(recipe: Recipe, env: VecEnv, progress: bool) -> SAC | PPO:
    if recipe.transfer_from:
        (representation,) = get_components(env)
        load_state_dicts(representation, read_checkpoint(recipe.transfer_from))
    elif recipe.has_constant:
        actor = load_actor(recipe.task)
        train_counterfactual(
            env, actor, recipe.pairs, recipe.updates, seed=recipe.seed, progress=progress
        )
    if recipe.agent == "PPO":
        return warm_start(env, recipe.task, seed=recipe.seed, device="cpu")
    return PRESETS[recipe.preset].create_agent(env, recipe.steps, recipe.seed)


def _load_model(recipe: Recipe, env: VecEnv, directory: Path) -> SAC | PPO:
    load(env, directory / _STATE_FILE)
    if isinstance(env, VecNormalize):
        env.obs_rms = VecNormalize.load(str(directory / _STATISTICS_FILE), env.venv).obs_rms
    if recipe.agent == "PPO":
        return PPO.load(directory / _MODEL_FILE, env, device="cpu")
    model = SAC.load(directory / _MODEL_FILE, env)
    model.load_replay_buffer(directory / _REPLAY_FILE)
    return model


def _save_checkpoint(
    model: SAC | PPO, env: VecEnv, lines: list[str], root: Path, step: int
) -> None:
    """Write `root/step` atomically, and delete the replay buffers of earlier checkpoints."""
    staging = root / ".partial"
    shutil.rmtree(staging, ignore_errors=True)
    save(env, staging / _STATE_FILE)
    model.save(staging / _MODEL_FILE)
    if isinstance(env, VecNormalize):
        env.save(str(staging / _STATISTICS_FILE))
    (staging / "episodes.csv").write_text("".join(lines))
    if isinstance(model, SAC):
        model.save_replay_buffer(staging / _REPLAY_FILE)
    old_replays = list(root.glob(f"[0-9]*/{_REPLAY_FILE}"))
    staging.rename(root / str(step))
    for replay in old_replays:
        replay.unlink()


def get_constant_rate(rate: float, progress: float) -> float:
    """Return `rate`. A schedule must be a named function, since `model.zip` pickles it."""
    return rate


def _find_latest_step(root: Path) -> int:
    return max((int(entry.name) for entry in root.glob("*") if entry.name.isdigit()), default=0)
