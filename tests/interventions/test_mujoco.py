"""MuJoCo variables: the simulator's state must match the reported values."""

import tempfile
from functools import cache

import gymnasium as gym
import gymnasium_robotics
import mujoco
import numpy as np
import pytest
import shimmy
from gymnasium.envs.mujoco import MujocoEnv
from hypothesis import given, settings
from hypothesis import strategies as st

from effectwrap import InterventionCurriculum, Stage, Variable, check_variables, evaluate_protocols
from effectwrap.interventions.mujoco.simulator import find_physics

gym.register_envs([gymnasium_robotics, shimmy])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
ROBOTS = {
    # env id: (keywords, body, joint, geom, actuator)
    "Hopper-v5": (
        {"terminate_when_unhealthy": False},
        "torso",
        "leg_joint",
        "foot_geom",
        "leg_joint",
    ),
    "HalfCheetah-v5": ({}, "bthigh", "fshin", "floor", "bfoot"),
    "Ant-v5": ({"terminate_when_unhealthy": False}, "torso", "hip_1", "floor", "ankle_2"),
    "dm_control/walker-walk-v0": ({}, "torso", "left_knee", "floor", "right_hip"),
}


@cache
def load_nominal_model(name):
    return find_physics(gym.make(name, **ROBOTS[name][0]).unwrapped)[0].__copy__()


def set_first_mass(env, mass):
    find_physics(env)[0].body_mass[1] = mass


def compute_expected_arrays(name, values):
    """Derive the model's arrays from only the nominal model and the reported values."""
    model, (_, body, joint, geom, actuator) = load_nominal_model(name), ROBOTS[name]
    mass, friction = model.body_mass.copy(), model.geom_friction.copy()
    damping, gear = model.dof_damping.copy(), model.actuator_gear.copy()
    mass[1] = values.get("first_mass", mass[1])
    mass[model.body(body).id] *= values.get(f"mass:{body}", 1)
    damping[model.joint(joint).dofadr] *= values.get(f"damping:{joint}", 1)
    friction[model.geom(geom).id] *= values.get(f"friction:{geom}", 1)
    actuated_joints = [model.joint(index).name for index in model.actuator_trnid[:, 0]]
    gear[actuated_joints.index(actuator)] *= values.get(f"motor:{actuator}", 1)
    return {
        "body_mass": mass * values.get("mass", 1),
        "geom_friction": friction * values.get("friction", 1),
        "dof_damping": damping * values.get("damping", 1),
        "actuator_gear": gear * np.reshape(values.get("motor", 1), (-1, 1)),
    }


STEP_STRATEGY = st.integers(1, 4) | st.just((1, 4))
TIMING_STRATEGY = st.fixed_dictionaries(
    {},
    optional={
        "step": STEP_STRATEGY,
        "repeat": STEP_STRATEGY,
        "duration": STEP_STRATEGY,
        "every": st.integers(1, 2),
    },
)
STAGES_STRATEGY = st.lists(
    st.tuples(st.lists(st.integers(0, 10), unique=True), TIMING_STRATEGY), min_size=1, max_size=3
)


@settings(max_examples=60)
@given(
    st.sampled_from(list(ROBOTS)),
    STAGES_STRATEGY,
    st.lists(st.integers(0, 8), min_size=2, max_size=4),
    st.booleans(),
)
def test_simulator_state_matches_reported_values(name, stages, lengths, with_options):
    keywords, body, joint, geom, actuator = ROBOTS[name]
    motor_count = load_nominal_model(name).nu
    candidates = [
        *("mass", "friction", "damping", "gravity", "push"),
        *(f"mass:{body}", f"damping:{joint}", f"friction:{geom}"),
        Variable(f"motor:{actuator}", {"choice": [0, 0.5]}),
        Variable("motor", ([0.1] * motor_count, [1] * motor_count)),
        Variable(
            "first_mass",
            (2, 9),
            apply=set_first_mass,
            default=load_nominal_model(name).body_mass[1],
        ),
    ]
    plan = [Stage([candidates[index] for index in indices], **timing) for indices, timing in stages]
    env = InterventionCurriculum(gym.make(name, **keywords), plan)
    model, data = find_physics(env.unwrapped)

    def assert_model_matches(values):
        for field, expected in compute_expected_arrays(name, values).items():
            np.testing.assert_allclose(getattr(model, field), expected, rtol=1e-12)
        assert model.body_subtreemass[0] == pytest.approx(model.body_mass.sum())
        assert model.opt.gravity[2] == pytest.approx(-9.81 * values.get("gravity", 1))
        np.testing.assert_allclose(data.xfrc_applied.sum(0)[:2], values.get("push", 0))

    for seed, length in enumerate(lengths):
        options = {"intervention": {"mass": 2}} if with_options and seed == 1 else None
        assert_model_matches(values := env.reset(seed=seed, options=options)[1]["intervention"])
        assert not options or values["mass"] == 2
        for _ in range(length):
            assert_model_matches(
                values := values | env.step(np.zeros(motor_count))[4].get("intervention", {})
            )


def collect_trajectory(env, steps=60):
    env.reset(seed=0)
    actions = np.random.default_rng(0).uniform(-1, 1, (steps, *env.action_space.shape))
    return np.array([env.step(action)[0] for action in actions])


def make_fixed_env(name, keywords=None, **values):
    variables = [Variable(key.replace("__", ":"), (value, value)) for key, value in values.items()]
    return InterventionCurriculum(gym.make(name, **keywords or {}), variables=variables)


def test_trajectory_is_bitwise_independent_of_variable_order():
    values = {
        "mass": 1.1,
        "mass__torso": 0.7,
        "motor": 0.9,
        "motor__bfoot": 0.3,
        "friction__floor": 0.3,
    }
    reversed_values = dict(reversed(values.items()))
    np.testing.assert_array_equal(
        *(
            collect_trajectory(make_fixed_env("HalfCheetah-v5", **v))
            for v in (values, reversed_values)
        )
    )


def test_user_edit_to_the_model_is_scaled_and_then_restored():
    env = InterventionCurriculum(gym.make("Hopper-v5"), "mass")
    env.reset(seed=0)
    (torso := env.unwrapped.model.body("torso")).mass[:] = 9
    factor = env.reset()[1]["intervention"]["mass"]
    assert torso.mass[0] == 9 * factor
    env.set_stages("none")
    env.reset()
    assert torso.mass[0] == 9


@pytest.mark.parametrize("name", ["HalfCheetah-v5", "Ant-v5"])
@pytest.mark.parametrize("factor", [0.3, 2])
def test_floor_friction_factor_matches_the_global_factor(name, factor):
    floor_trajectory, global_trajectory = (
        collect_trajectory(make_fixed_env(name, friction__floor=factor)),
        collect_trajectory(make_fixed_env(name, friction=factor)),
    )
    np.testing.assert_allclose(floor_trajectory, global_trajectory, atol=1e-7)
    assert not np.allclose(floor_trajectory, collect_trajectory(gym.make(name)), atol=0.01)


def test_ineffective_or_overridden_factor_warns():
    with pytest.warns(UserWarning, match="contacts with foot_geom take its friction"):
        make_fixed_env("Hopper-v5", friction__floor=0.5)
    with pytest.warns(UserWarning, match="nothing to scale"):
        make_fixed_env("Hopper-v5", damping__rootx=2)
    assert (
        "friction" not in InterventionCurriculum(gym.make("Pusher-v5")).reset()[1]["intervention"]
    )


class Slider(MujocoEnv):
    metadata = {"render_modes": []}  # noqa: RUF012

    def __init__(self, actuator):
        with tempfile.NamedTemporaryFile("w", suffix=".xml") as file:
            file.write(
                '<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0" damping="30" '
                'range="-2 2"/><geom size=".1" mass="2"/></body></worldbody>'
                f"<actuator>{actuator}</actuator></mujoco>"
            )
            file.flush()
            super().__init__(file.name, 10, gym.spaces.Box(-9, 9, (1,), float))

    def reset_model(self):
        return self.data.qpos.copy()

    def step(self, action):
        self.do_simulation(action, self.frame_skip)
        return self.data.qpos.copy(), 0.0, False, False, {}


@pytest.mark.parametrize(
    "actuator",
    [
        '<motor joint="x" gear="3"/>',
        '<position joint="x" kp="400" kv="2"/>',
        '<position joint="x" kp="400" forcerange="-5 5"/>',
        '<velocity joint="x" kv="20"/>',
        '<damper joint="x" kv="20" ctrlrange="0 1"/>',
        '<muscle joint="x" force="50" lengthrange="-2 2" fpmax="1e-9"/>',
    ],
)
@pytest.mark.parametrize("factor", [0, 0.4])
def test_motor_factor_scales_the_force_of_each_actuator_type(actuator, factor):
    forces = []
    for env in (
        Slider(actuator),
        InterventionCurriculum(Slider(actuator), variables=Variable("motor:x", (factor,) * 2)),
    ):
        env.reset(seed=0)
        data = env.unwrapped.data
        data.qpos[:], data.qvel[:], data.ctrl[:], data.act[:] = 0.2, 0.3, 0.5, 0.5
        mujoco.mj_forward(env.unwrapped.model, data)
        forces.append(data.qfrc_actuator[0])
    assert forces[1] == pytest.approx(factor * forces[0], abs=1e-6) and abs(forces[0]) > 1


def test_push_applies_a_force_for_its_duration():
    push = Stage(Variable("push", (60, 60)), step=5, duration=50)
    env = InterventionCurriculum(Slider('<motor joint="x"/>'), push)
    env.reset(seed=0)
    speeds = [env.step(np.zeros(1)) and env.unwrapped.data.qvel[0] for _ in range(100)]
    assert (speeds[4], speeds[54], speeds[99]) == pytest.approx((0, 60 / 30, 0), abs=0.01)


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        (Variable("mass", (0, 1)), "'mass' must be above 0"),
        (Variable("mass:torso", {"normal": [1, 2]}), "must be above 0"),
        (Variable("damping", {"choice": [1, -1]}), "must be at least 0"),
        (Variable("motor", ([0, 0], [1, 1])), r"one number or of shape \(3,\)"),
        (Variable("push", ([0] * 4, [1] * 4)), "shape"),
        ("mass:torsso", "Did you mean 'torso'"),
        ("gravity:torso", "Gravity is global"),
        ("mas", "Did you mean 'mass'"),
    ],
)
def test_out_of_domain_values_and_unknown_names_are_rejected(variable, message):
    with pytest.raises(ValueError, match=message):
        InterventionCurriculum(gym.make("Hopper-v5"), variables=[variable])


def test_domain_is_enforced_for_servos_reset_options_and_distribution_tails():
    with pytest.raises(ValueError, match="at least 0"):
        InterventionCurriculum(
            Slider('<position joint="x"/>'), variables=Variable("motor", (-1, 1))
        )
    env = InterventionCurriculum(
        gym.make("Hopper-v5"), variables=Variable("mass", {"normal": [1, 0.42]})
    )
    with pytest.raises(ValueError, match="above 0"):
        env.reset(options={"intervention": {"mass": -1}})
    assert 0 < min(env.reset(seed=seed)[1]["intervention"]["mass"] for seed in range(500)) < 0.1


THIRD_PARTY_ENV_IDS = [
    "PointMaze_UMaze-v3",
    "AntMaze_UMaze-v5",
    "AdroitHandDoor-v1",
    "dm_control/cheetah-run-v0",
]


@pytest.mark.parametrize("name", THIRD_PARTY_ENV_IDS)
@pytest.mark.slow
def test_third_party_envs_have_effective_builtin_variables(name):
    samples = InterventionCurriculum(gym.make(name)).reset(seed=0)[1]["intervention"]
    assert {"mass", "motor"} <= samples.keys()
    assert check_variables(name, [*samples, "push"], steps=100, episodes=3) == []


@pytest.mark.parametrize("name", ["HalfCheetah-v5", *THIRD_PARTY_ENV_IDS])
@pytest.mark.slow
def test_protocols_evaluate_the_edited_model_without_modifying_it(name):
    def build_env():
        env = InterventionCurriculum(gym.make(name, max_episode_steps=8))
        model = find_physics(env.unwrapped)[0]
        model.actuator_gear[0] *= -2
        model.opt.timestep /= 2
        return VelocityReward(env)

    class VelocityReward(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.speeds = find_physics(env.unwrapped)[1].qvel[:2]  # a view of the simulator

        def step(self, action):
            observation, _, *rest = self.env.step(action)
            return observation, self.speeds.sum(), *rest

    (stepped_env := build_env()).reset(seed=5)
    stepped_env.step(action := np.full(stepped_env.action_space.shape, 0.5))
    model, data = find_physics(stepped_env.unwrapped)
    before = model.body_mass.tobytes(), data.qpos.tobytes()
    options = {"protocols": ["none", "mass B"], "episodes": 2, "progress": False}
    instance_scores, factory_scores = (
        evaluate_protocols(lambda _: action, task, **options) for task in (stepped_env, build_env)
    )
    for protocol in instance_scores:
        assert instance_scores[protocol].returns == pytest.approx(
            factory_scores[protocol].returns, rel=1e-6
        )
    assert (model.body_mass.tobytes(), data.qpos.tobytes()) == before


@pytest.mark.parametrize(("floor", "foot"), [(0.1, 0.5), (0.5, 0.1), (0.1, 2)])
def test_contact_uses_the_lower_of_two_friction_factors(floor, foot):
    env = make_fixed_env("HalfCheetah-v5", friction__floor=floor, friction__bfoot=foot)
    env.reset(seed=0)
    frictions, geom = set(), env.unwrapped.model.geom("bfoot").id
    for _ in range(30):
        env.step(np.zeros(6))
        frictions |= {
            contact.friction[0] for contact in env.unwrapped.data.contact if geom in contact.geom
        }
    assert list(frictions) == [pytest.approx(0.4 * min(floor, foot))]


def test_rewrapping_an_env_does_not_compound_factors():
    env = gym.make("Hopper-v5")
    InterventionCurriculum(env, ["mass", "gravity"]).reset(seed=0)
    factor = InterventionCurriculum(env, "mass").reset(seed=1)[1]["intervention"]["mass"]
    np.testing.assert_allclose(
        env.unwrapped.model.body_mass, factor * load_nominal_model("Hopper-v5").body_mass
    )
    assert env.unwrapped.model.opt.gravity[2] == -9.81


class Linkage(Slider):
    """Two sliders, with a servo on the first, a muscle on a tendon, and a weld to a mocap body."""

    def __init__(self, joint_limit, tendon_limit):
        with tempfile.NamedTemporaryFile("w", suffix=".xml") as file:
            file.write(
                f"""<mujoco><worldbody>
                <body><joint name="a" type="slide" actuatorfrcrange="-{joint_limit} {joint_limit}"/>
                    <geom size=".1"/></body>
                <body pos="1 0 0"><joint name="b" type="slide" range="-1 1"/>
                    <geom size=".1"/></body>
                <body name="tool" pos="2 0 0"><freejoint/><geom size=".1"/></body>
                <body name="handle" pos="3 0 0" mocap="true"/></worldbody>
                <tendon><fixed name="t" range="-1 1" actuatorfrclimited="true"
                    actuatorfrcrange="-{tendon_limit} 0"><joint joint="b" coef="1"/></fixed>
                </tendon>
                <equality><weld body1="handle" body2="tool"/></equality>
                <actuator><position joint="a" kp="50"/><muscle tendon="t"/></actuator></mujoco>"""
            )
            file.flush()
            MujocoEnv.__init__(self, file.name, 1, gym.spaces.Box(-9, 9, (9,), float))
        self.model.eq_data[0, 3:10] = 0.5, 0, 0, 0, 0, 0, 0

    def measure_forces(self):
        self.data.ctrl[:] = self.data.act[:] = 1
        mujoco.mj_forward(self.model, self.data)
        return self.data.qfrc_actuator[:2].copy()


@given(*[st.sampled_from([2, 10**6])] * 2, st.floats(0.2, 3), st.floats(0.2, 3))
def test_factors_change_only_the_forces_that_they_name(joint_limit, tendon_limit, mass, motor):
    nominal, scaled = Linkage(joint_limit, tendon_limit), Linkage(joint_limit, tendon_limit)
    InterventionCurriculum(scaled, []).reset(
        options={"intervention": {"mass": mass, "motor": motor}}
    )
    np.testing.assert_allclose(scaled.measure_forces(), motor * nominal.measure_forces())
    np.testing.assert_array_equal(scaled.model.eq_data, nominal.model.eq_data)
