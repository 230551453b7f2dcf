"""CausalWorld's tasks, compared with the upstream env and with pybullet's state."""

import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pybullet
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from effectwrap import (
    InfeasibleIntervention,
    InterventionCurriculum,
    Stage,
    Variable,
    load_actor,
    make,
)
from effectwrap.envs.causalworld import package, simulator
from effectwrap.envs.causalworld.tasks import TASKS

ROBOT, TABLE, WALL, BLOCK, GOAL = 1, 2, 3, 4, 5
LINKS = [1, 2, 3, 4, 6, 7, 8, 9, 11, 12, 13, 14]
JOINTS = [2, 3, 4, 7, 8, 9, 12, 13, 14]
FLOOR_HEIGHT = 0.011
ZERO_ACTION = np.zeros(9)
SMALL_TASK_OPTIONS = {
    "StackedBlocks": {"num_of_levels": 1},
    "CreativeStackedBlocks": {"num_of_levels": 3},
}


def build_upstream_env(task, **options):
    generator = package.generate_task(TASKS[task].identifier, **TASKS[task].options | options)
    return package.build_upstream_env(generator, skip_frame=3)


def assert_same_steps(env, upstream, observation, policy, steps):
    for _ in range(steps):
        action = policy(observation)
        observation, reward, _, _, info = env.step(action)
        expected, expected_reward, _, expected_info = upstream.step(action)
        np.testing.assert_allclose(observation, expected, rtol=0, atol=1e-12)
        assert reward == pytest.approx(expected_reward, abs=1e-12)
        assert info["fractional_success"] == pytest.approx(expected_info["fractional_success"])
        assert observation in env.observation_space
    return observation


def create_policy(task, env):
    env.action_space.seed(0)
    return load_actor(task) if TASKS[task].actor else lambda _: env.action_space.sample()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_steps_match_upstream(task):
    env, upstream = (
        make(task, **SMALL_TASK_OPTIONS.get(task, {})),
        build_upstream_env(task, **SMALL_TASK_OPTIONS.get(task, {})),
    )
    for steps in (250 if TASKS[task].actor else 20, 40):
        observation, _ = env.reset()
        assert np.array_equal(observation, upstream.reset())
        assert_same_steps(env, upstream, observation, create_policy(task, env), steps)


@pytest.mark.parametrize(
    "options", [{"dense_reward_weights": [750, 250, 100]}, {"activate_sparse_reward": True}]
)
def test_reward_options_match_upstream(options):
    env, upstream = make("Pushing", **options), build_upstream_env("Pushing", **options)
    upstream.reset()
    assert_same_steps(env, upstream, env.reset()[0], load_actor("Pushing"), 100)


def test_stacking_reward_for_upper_block_matches_upstream():
    lower_block_options = {"tool_block_1_position": np.array([-0.06, -0.06, 0.0325])}
    for height in (0.0325, 0.2):
        options = lower_block_options | {"tool_block_2_position": np.array([0.05, 0.05, height])}
        env, upstream = make("Stacking2", **options), build_upstream_env("Stacking2", **options)
        upstream.reset()
        assert_same_steps(env, upstream, env.reset()[0], lambda _: ZERO_ACTION, 15)


EQUIVALENT_INTERVENTIONS = [
    (
        {"block_mass": 0.09, "floor_friction": 0.7, "gravity": -6},
        {"tool_block": {"mass": 0.09}, "floor_friction": 0.7, "gravity": [0, 0, -6]},
    ),
    (
        {"block_size": [0.06, 0.07, 0.08]},
        {
            "tool_block": {
                "size": np.array([0.06, 0.07, 0.08]),
                "cartesian_position": [0, -0.08, 0.04],
            }
        },
    ),
    (
        {"block_position": [0.1, 1], "block_yaw": 0.5, "goal_position": [0.05, -2], "goal_yaw": 2},
        {
            "tool_block": {
                "cylindrical_position": [0.1, 1, 0.0325],
                "euler_orientation": [0, 0, 0.5],
            },
            "goal_block": {
                "cylindrical_position": [0.05, -2, 0.0325],
                "euler_orientation": [0, 0, 2],
            },
        },
    ),
    (
        {"link_mass": 0.04, "joint_positions": [0.2, 0.5, -1] * 3},
        {
            f"robot_finger_{finger}_link_{link}": {"mass": 0.04}
            for finger in (60, 120, 300)
            for link in range(4)
        }
        | {"joint_positions": [0.2, 0.5, -1] * 3},
    ),
    ({}, {}),
]


def test_trajectories_under_interventions_match_upstream(monkeypatch):
    monkeypatch.setattr(
        simulator, "_SHAPES_BETWEEN_RELOADS", 10
    )  # covers resets with and without reload
    env, upstream, actor = make("Pushing"), build_upstream_env("Pushing"), load_actor("Pushing")
    for values, upstream_values in EQUIVALENT_INTERVENTIONS:
        observation, _ = env.reset(options={"intervention": values})
        upstream.reset()
        assert upstream.do_intervention(upstream_values, check_bounds=False)[0]
        upstream.get_task()._set_task_state()  # updates the baseline of its next reward
        observation = assert_same_steps(env, upstream, observation, actor, 60)

        observation = env.unwrapped.intervene({"block_mass": 0.05, "stage_friction": 0.4})
        upstream.do_intervention({"tool_block": {"mass": 0.05}, "stage_friction": 0.4}, False)
        assert_same_steps(env, upstream, observation, actor, 20)


def test_reset_clears_contacts():
    actions = np.repeat(np.random.default_rng(0).uniform(-1, 1, (2, 15, 9)).astype("f"), 10, 1)

    def roll_out_episodes(episodes):
        env = make("PickAndPlace")
        for episode in episodes:
            env.reset()
            observations = [env.step(action)[0] for action in episode]
        return observations[-1]

    assert np.array_equal(roll_out_episodes(actions), roll_out_episodes(actions[1:]))


def read_variables(env):
    """Return Pushing's variables, read directly from pybullet."""
    client = {"physicsClientId": env.unwrapped.client}

    def get_dynamics(body, link=-1):
        return pybullet.getDynamicsInfo(body, link, **client)

    def get_shape(body):
        return pybullet.getVisualShapeData(body, **client)[0]

    colors = {s[1]: s[7][:3] for s in pybullet.getVisualShapeData(ROBOT, **client)}
    engine = pybullet.getPhysicsEngineParameters(**client)
    values = {
        "gravity": engine["gravityAccelerationZ"],
        "floor_friction": get_dynamics(TABLE)[1],
        "stage_friction": get_dynamics(WALL)[1],
        "floor_color": get_shape(TABLE)[7][:3],
        "stage_color": get_shape(WALL)[7][:3],
        "link_mass": [get_dynamics(ROBOT, link)[0] for link in LINKS],
        "link_color": [colors[link] for link in LINKS],
        "joint_positions": [joint[0] for joint in pybullet.getJointStates(ROBOT, JOINTS, **client)],
        "block_mass": get_dynamics(BLOCK)[0],
    }
    for name, body in (("block", BLOCK), ("goal", GOAL)):
        (x, y, z), orientation = pybullet.getBasePositionAndOrientation(body, **client)
        values[f"{name}_position"] = np.hypot(x, y), np.arctan2(y, x)
        values[f"{name}_yaw"] = pybullet.getEulerFromQuaternion(orientation)[2]
        shape = get_shape(body)
        values[f"{name}_color"], values[f"{name}_size"] = shape[7][:3], shape[3]
        values[f"{name}_base_height"] = z - FLOOR_HEIGHT - shape[3][2] / 2
    return values


def assert_variables(env, values):
    actual = read_variables(env)
    for name, value in values.items():
        np.testing.assert_allclose(actual[name], value, atol=1e-6, err_msg=name)


MOVED_BY_PHYSICS = {"block_position", "block_yaw", "joint_positions"}


@pytest.fixture(scope="module")
def pushing():
    return InterventionCurriculum(make("Pushing"))


@given(seed=st.integers(0, 2**32), space=st.sampled_from("AB"), data=st.data())
def test_reported_values_are_applied_until_reset(pushing, seed, space, data):
    variables = {variable.name: variable for variable in pushing.unwrapped.causal_variables}
    names = data.draw(st.lists(st.sampled_from(sorted(variables)), min_size=1, unique=True))
    pushing.set_stages("none")
    first, _ = pushing.reset()
    defaults = read_variables(pushing)

    pushing.set_stages(Stage(names, space))
    values = pushing.reset(seed=seed)[1]["intervention"]
    assert values.keys() == set(names)
    for name, value in values.items():
        low, high = variables[name].range(space)
        assert np.all(np.less_equal(low, value) & np.less_equal(value, high))
    assert_variables(pushing, values | {"block_base_height": 0, "goal_base_height": 0})
    for _ in range(5):
        pushing.step(ZERO_ACTION)
    assert_variables(pushing, {name: values[name] for name in values.keys() - MOVED_BY_PHYSICS})

    pushing.set_stages("none")
    assert np.array_equal(pushing.reset()[0], first)
    assert_variables(pushing, defaults)


def test_stage_with_step_intervenes_in_every_episode():
    env = InterventionCurriculum(make("Pushing"), Stage(["block_size", "goal"], step=2))
    for episode in range(2):
        env.reset(seed=episode)
        infos = [env.step(ZERO_ACTION)[4] for _ in range(4)]
        assert ["intervention" in info for info in infos] == [False, False, True, False]
        values = infos[2]["intervention"]
        assert_variables(env, values | {"goal_size": values["block_size"]})


def test_explicit_goal_size_persists_when_block_size_changes():
    env = make("Pushing")
    env.reset(options={"intervention": {"goal_size": 0.08}})
    assert_variables(env, {"goal_size": 0.08, "block_size": 0.08})
    env.unwrapped.intervene({"block_size": 0.06})
    assert_variables(env, {"goal_size": 0.08, "block_size": 0.06, "goal_base_height": 0})


@pytest.mark.parametrize(
    "values",
    [
        {"block_position": [0.2, 0], "block_mass": 0.09},
        {"goal_position": [0.4, 0], "floor_friction": 0.1},
        {"block_size": 0.3, "link_mass": 0.02},
    ],
)
def test_infeasible_intervention_raises_and_rolls_back(values):
    env, actor = make("Pushing").unwrapped, load_actor("Pushing")
    observation, _ = env.reset()
    for _ in range(20):
        observation = env.step(actor(observation))[0]
    before = read_variables(env)
    with pytest.raises(InfeasibleIntervention):
        env.intervene(values)
    assert_variables(env, before)
    np.testing.assert_allclose(env.observe(), observation, atol=1e-9)
    assert "intervention" not in env.step(ZERO_ACTION)[4]


def test_range_without_feasible_values_raises(monkeypatch):
    monkeypatch.setattr("effectwrap.interventions.curriculum._MAX_ATTEMPTS", 3)
    out_of_range = Variable("goal_position", a=([0.4, 0], [0.5, 1]))
    with pytest.raises(InfeasibleIntervention, match="narrow the variables' ranges"):
        InterventionCurriculum(make("Pushing"), variables=out_of_range).reset()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"block_mass": np.nan}, "block_mass must be finite"),
        ({"block_mass": -1}, "from 0.0001 to 100"),
        ({"blok_mass": 0.1}, "Did you mean 'block_mass'"),
        ({"block_size": [0.06, 0.06]}, r"shape \(3,\)"),
    ],
)
def test_invalid_values_are_rejected(pushing, values, message):
    with pytest.raises(ValueError, match=message):
        pushing.unwrapped.reset(options={"intervention": values})


def test_redeclared_variable_needs_no_apply_function():
    env = InterventionCurriculum(make("Stacking2"), variables=Variable("block_mass", (0.1, 0.2)))
    masses = env.reset(seed=0)[1]["intervention"]["block_mass"]
    actual = [pybullet.getDynamicsInfo(body, -1, env.unwrapped.client)[0] for body in (4, 5)]
    assert actual == masses.tolist()
    assert 0.1 < actual[0] == actual[1] < 0.2


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_curricula_are_seeded_and_preserve_observation_space(task):
    env = InterventionCurriculum(make(task, **SMALL_TASK_OPTIONS.get(task, {})), "none")
    plain, info = env.reset(seed=0)
    assert info["intervention"] == {}
    for stage in ("goal", "everything", Stage("everything", "B")):
        env.set_stages(stage)
        observation, info = env.reset(seed=np.int64(1))
        assert "goal_position" in info["intervention"]
        assert not np.array_equal(observation, plain)
        assert np.array_equal(observation, env.reset(seed=1)[0])
        assert env.step(ZERO_ACTION)[0] in env.observation_space


def test_stacked_goals_move_rigidly():
    env = make("Stacking2").unwrapped
    observation, _ = env.reset(options={"intervention": {"goal_position": [0.1, 0]}})
    lower, upper = observation[66:69], observation[77:80]
    np.testing.assert_allclose([lower, upper], [[0.2, 0, -0.87], [0.2, 0, -0.61]], atol=1e-9)


def test_rewind_restores_state_and_step_count():
    env, actor = make("Pushing", max_episode_steps=45).unwrapped, load_actor("Pushing")
    observation, _ = env.reset()
    for _ in range(30):
        observation = env.step(actor(observation))[0]
    env.mark()
    first = [env.step(ZERO_ACTION) for _ in range(15)]
    assert np.array_equal(env.rewind(), observation)
    np.testing.assert_equal([env.step(ZERO_ACTION) for _ in range(15)], first)
    env.intervene({"block_mass": 0.1})
    with pytest.raises(RuntimeError, match="Call mark"):
        env.rewind()


@pytest.mark.parametrize(("options", "steps"), [({}, 833), ({"max_episode_steps": 7}, 7)])
def test_episode_truncates_when_remaining_time_is_zero(options, steps):
    env = make("Pushing", **options)
    assert env.reset()[0][0] == 1
    outcomes = [env.step(ZERO_ACTION) for _ in range(steps)]
    assert [o[2:4] for o in outcomes] == [(False, False)] * (steps - 1) + [(False, True)]
    assert -1 <= outcomes[-1][0][0] < -0.999


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_env_checker_rendering_and_option_validation():
    check_env(make("pick_and_place").unwrapped)
    env = gym.make(make("PUSHING", render_mode="rgb_array", tool_block_mass="5e-2").spec)
    env.reset(options={"intervention": {"block_color": [0, 0, 1]}})
    assert_variables(env, {"block_mass": 0.05})
    red, _, blue = env.render().transpose(2, 0, 1).astype(int)
    assert (blue - red > 100).sum() > 100
    wide = make("Pushing", render_mode="rgb_array", width="96", height=40)
    wide.reset()
    assert (red.shape, wide.render().shape) == ((240, 320), (40, 96, 3))
    with pytest.raises(ValueError, match="Did you mean 'skip_frame'"):
        make("Pushing", skip_frames=3)
    with pytest.raises(ValueError, match="9 finite numbers"):
        env.step(np.full(9, np.nan))


def test_close_is_idempotent_and_copies_are_independent():
    old = make("Pushing")
    old.reset()
    old.close()
    new = make("Pushing")
    clone = copy.deepcopy(new)
    old.close()
    assert np.array_equal(new.reset()[0], clone.reset()[0])
    assert clone.unwrapped.client != new.unwrapped.client
    with pytest.raises(RuntimeError, match="closed"):
        old.step(ZERO_ACTION)


def test_interventions_apply_in_subprocesses():
    envs = make_vec_env(
        "effectwrap/Pushing-v0",
        2,
        wrapper_class=InterventionCurriculum,
        wrapper_kwargs={"stages": "goal"},
        vec_env_cls=SubprocVecEnv,
        vec_env_kwargs={"start_method": "fork"},
    )
    first, second = envs.reset()
    envs.close()
    assert np.array_equal(first[:45], second[:45])
    assert not np.array_equal(first[45:], second[45:])


@pytest.mark.slow
def test_global_state_is_unchanged():
    script = """
import logging, warnings, numpy as np, scipy.spatial.transform, effectwrap
def get_state():
    root = logging.getLogger()
    return root.level, root.handlers[:], warnings.filters[:], np.random.get_state()[1].tolist()
before = get_state()
env = effectwrap.InterventionCurriculum(effectwrap.make("General"))
env.reset()
assert get_state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_missing_package_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pybullet", None)
    with pytest.raises(ImportError, match="pip install"):
        package.import_dependency.__wrapped__("pybullet")


def test_relative_actions_and_positions_match_absolute_ones():
    plain = make("Pushing", skip_frame=12)
    relative = make("Pushing", skip_frame=12, joint_step=0.1, relative_positions=True)
    absolute, relative_observation = (env.reset(seed=0)[0] for env in (plain, relative))
    np.testing.assert_allclose(
        relative_observation[49:52], [0, 1.6, 0], atol=1e-9
    )  # the goal is 16 cm away
    np.testing.assert_allclose(
        relative_observation[19:21], 5 * (absolute[19:21] - absolute[32:34]), atol=1e-9
    )
    np.testing.assert_array_equal(relative_observation[28:49], absolute[28:49])
    half_range = np.array([1.285, 1.385, 3.0] * 3)
    action = np.linspace(-1, 1, 9)
    expected = plain.step(absolute[1:10] + 0.1 * action / half_range)[0]
    np.testing.assert_allclose(relative.step(action)[0][1:10], expected[1:10], atol=1e-6)


def test_negative_finger_gain_reverses_only_that_finger():
    env, action = make("Reaching", joint_step=0.1), np.full(9, 0.5, np.float32)

    def run_episode(gains, action):
        env.reset(options={"intervention": {"finger_gain": gains}})
        return [env.step(action)[0] for _ in range(5)]

    expected = run_episode([1, 1, 1], action * np.float32([1, -1, 1]).repeat(3))
    np.testing.assert_array_equal(run_episode([1, -1, 1], action), expected)
    assert not np.allclose(run_episode([1, 1, 1], action), expected)
