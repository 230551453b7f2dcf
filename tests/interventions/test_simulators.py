"""Variables of generated MuJoCo models, of PyBullet, and of any env's sensors."""

from contextlib import closing

import gymnasium as gym
import mujoco
import numpy as np
import pybullet
import pybullet_data
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pybullet_utils.bullet_client import BulletClient

from effectwrap import InterventionCurriculum, Stage, Variable, check_variables, make

ACTUATORS = {
    "motor": '<motor joint="j{i}" gear="{m}"/>',
    "servo": '<position joint="j{i}" kp="{m}" forcerange="-{m} {m}"/>',
    "muscle": '<muscle tendon="t{i}" force="{m}" lengthrange="-1 1"/>',
}
FACTOR = st.floats(0.3, 3)
LINKS = st.lists(
    st.tuples(st.sampled_from(["hinge", "slide"]), st.sampled_from(list(ACTUATORS)), st.booleans()),
    min_size=1,
    max_size=3,
)
QUANTITIES = ("mass", "motor", "damping", "frictionloss", "armature")


class Chain(gym.Env):
    """Links on a floor, with a weld. `values` are compiled in, as the reference for variables."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, links, values):
        mass, motor, damping, frictionloss, armature = (values.get(x, 1) for x in QUANTITIES)
        bodies = tendons = actuators = ""
        for i, (kind, actuator, is_limited) in enumerate(links):
            center = np.add([0.1, 0, 0], values.get("center_of_mass:b0", 0) * (i == 0))
            limit = f'actuatorfrcrange="-{0.2 * motor} {0.2 * motor}"' * (actuator != "muscle")
            bodies += f"""<body name="b{i}" pos=".2 0 0"><geom type="box" size=".1 .03 .03" pos=".1 0 0"/>
                <inertial pos="{" ".join(map(str, center))}" mass="{mass}"
                    diaginertia="{0.01 * mass} {0.02 * mass} {0.02 * mass}"/>
                <joint name="j{i}" type="{kind}" axis="0 1 0" range="-1 1" damping="{0.5 * damping}"
                    frictionloss="{0.1 * frictionloss}" armature="{0.05 * armature}" {limit * is_limited}/>"""  # noqa: E501
            tendons += f'<fixed name="t{i}" stiffness="2"><joint joint="j{i}" coef="1"/></fixed>'
            actuators += ACTUATORS[actuator].format(i=i, m=3 * motor)
        self.model = mujoco.MjModel.from_xml_string(
            f"""<mujoco><compiler angle="radian"/><worldbody>{bodies}{"</body>" * len(links)}
            <geom type="plane" size="1 1 1" pos="0 0 -.04"/><body name="handle" mocap="true"/>
            </worldbody><tendon>{tendons}</tendon><actuator>{actuators}</actuator>
            <equality><weld body1="handle" body2="b0" solref="1 1"/></equality></mujoco>"""
        )
        self.model.eq_data[0, 3] += 0.05  # an env's own edit
        self.data = mujoco.MjData(self.model)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def simulate(self):
        for step in range(100):
            self.data.ctrl[:] = np.sin(step / 10)
            mujoco.mj_step(self.model, self.data)
        return np.concatenate([self.data.qpos, self.data.qvel])


@given(
    LINKS,
    st.fixed_dictionaries(
        {},
        optional=dict.fromkeys(QUANTITIES, FACTOR)
        | {"center_of_mass:b0": st.tuples(*[st.floats(-0.05, 0.05)] * 3).map(np.array)},
    ),
)
def test_variables_equal_a_model_that_was_compiled_with_their_values(links, values):
    env = InterventionCurriculum(Chain(links, {}), [])
    env.reset(options={"intervention": dict.fromkeys(QUANTITIES, 2) | {"center_of_mass:b0": 0.1}})
    env.reset(options={"intervention": values})
    np.testing.assert_allclose(env.unwrapped.simulate(), Chain(links, values).simulate(), atol=1e-6)


def test_center_of_mass_names_what_it_needs():
    with pytest.raises(ValueError, match="center_of_mass:<body>"):
        InterventionCurriculum(make("Hopper-v5"), variables=["center_of_mass"])
    assert not check_variables("Hopper-v5", ["center_of_mass:torso", "armature"], episodes=1)


class BulletRobot(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, reloads):
        self.client, self.reloads = BulletClient(pybullet.DIRECT), reloads

    def reset(self, *, seed=None, options=None):
        if self.reloads or not self.client.getNumBodies():
            self.client.resetSimulation()
            self.client.loadURDF(f"{pybullet_data.getDataPath()}/cartpole.urdf")
        return np.zeros(1, np.float32), {}

    def read_links(self):
        rows = (self.client.getDynamicsInfo(0, link) for link in range(2))
        return np.array([[mass, friction, *inertia] for mass, friction, inertia, *_ in rows])

    def close(self):
        self.client.disconnect()


@pytest.mark.parametrize("reloads", [False, True])
def test_pybullet_links_match_the_reported_values(reloads):
    with closing(robot := BulletRobot(reloads)):
        robot.reset()
        nominal = robot.read_links()
        env = InterventionCurriculum(robot, Stage(["mass", "mass:Pole", "friction:cart"], every=2))
        for _ in range(4):
            values, expected = env.reset()[1]["intervention"], nominal.copy()
            expected[:, [0, 2, 3, 4]] *= values.get("mass", 1)
            expected[1, [0, 2, 3, 4]] *= values.get("mass:Pole", 1)
            expected[0, 1] *= values.get("friction:cart", 1)
            np.testing.assert_allclose(robot.read_links(), expected)
        with pytest.raises(ValueError, match="Did you mean 'pole'"):
            env.reset(options={"intervention": {"mass:poll": 2}})


@given(st.integers(0, 4), st.floats(-0.01, 0.01))
def test_observations_are_delayed_and_biased(delay, bias):
    def collect_observations(values):
        env = InterventionCurriculum(make("CartPole-v1"), [])
        env.reset(options={"intervention": {"observation_delay": 2}})
        first = env.reset(seed=0, options={"intervention": values})[0]
        return np.array([first, *(env.step(step % 2)[0] for step in range(8))])

    expected = collect_observations({})[(np.arange(9) - delay).clip(0)] + [bias, 0, 0, 0]
    actual = collect_observations({"observation_delay": delay, "observation_bias": [bias, 0, 0, 0]})
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_each_sensor_has_its_own_default_bias():
    env = InterventionCurriculum(make("CartPole-v1"), variables=["observation_bias"])
    assert len(set(env.reset(seed=0)[1]["intervention"]["observation_bias"])) == 4


def test_state_that_survives_a_reset_is_not_taken_for_an_effect():
    class WarmStarted(gym.Env):
        observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
        unused, residue, last_action = 0, None, None

        def reset(self, *, seed=None, options=None):
            self.residue = self.last_action
            return np.zeros(1, np.float32), {}

        def step(self, action):
            # Only an episode after one with other actions is affected, as under a warm start.
            self.last_action, is_stale = action, self.residue not in (None, action)
            return np.float32([1e-6 * is_stale]), 0.0, True, False, {}

    with pytest.raises(ValueError, match="not repeatable"):
        check_variables(WarmStarted(), [Variable("unused", (0, 1))])
