import numpy as np
import pytest

from effectwrap import InterventionCurriculum, Stage, Variable, evaluate_protocols, make

CLASSIC_ENV_IDS = [
    "Pendulum-v1",
    "CartPole-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
]
MUJOCO_ENV_IDS = [
    "Ant-v5",
    "HalfCheetah-v5",
    "Hopper-v5",
    "InvertedPendulum-v5",
    "Reacher-v5",
    "Swimmer-v5",
]


def run_episode(env, steps=40):
    _, info = env.reset(seed=0)
    env.action_space.seed(0)
    transitions = []
    while len(transitions) < steps and not (
        transitions and (transitions[-1][2] or transitions[-1][3])
    ):
        transitions.append(env.step(env.action_space.sample()))
    return transitions[-1][0].tolist(), info.get("intervention")


@pytest.mark.parametrize("name", CLASSIC_ENV_IDS + MUJOCO_ENV_IDS)
def test_builtin_variables_stay_in_range_change_the_dynamics_and_are_restored(name):
    env, (nominal, _) = InterventionCurriculum(make(name)), run_episode(make(name))
    variables = env.component.get_reset_variables()
    assert set(run_episode(env)[1]) == {variable.name for variable in variables} != set()
    for variable in variables:
        for space in "AB":
            env.set_stages(Stage(variable.name, space))
            observation, values = run_episode(env)
            low, high = variable.range(space)
            assert low <= values[variable.name] <= high
            assert observation != nominal, variable.name
    env.set_stages("none")
    np.testing.assert_allclose(run_episode(env)[0], nominal, atol=1e-9)


def test_mujoco_factor_does_not_compound_across_resets():
    env = InterventionCurriculum(make("Hopper-v5"))
    model, nominal = env.unwrapped.model, make("Hopper-v5").unwrapped.model
    for seed in range(3):
        values = env.reset(seed=seed)[1]["intervention"]
        np.testing.assert_allclose(
            model.body_subtreemass, values["mass"] * nominal.body_subtreemass
        )
        np.testing.assert_allclose(model.opt.gravity, values["gravity"] * nominal.opt.gravity)
        np.testing.assert_allclose(model.actuator_gear, values["motor"] * nominal.actuator_gear)


def test_redeclaring_a_builtin_variable_changes_only_its_range():
    env = InterventionCurriculum(make("CartPole-v1"), variables=[Variable("masspole", (2, 2))])
    env.reset(seed=0)
    assert env.unwrapped.total_mass == 3
    env = InterventionCurriculum(make("Hopper-v5"), variables=[Variable("gravity", (2, 2))])
    env.reset(seed=0)
    assert env.unwrapped.model.opt.gravity[2] == -2 * 9.81


def test_protocols_run_on_mujoco():
    scores = evaluate_protocols(lambda _: np.zeros(1), "InvertedPendulum-v5", episodes=4)
    assert {"none", "mass A", "motor B", "all A", "all B"} < set(scores)
    assert scores["gravity B"].returns != scores["none"].returns


def test_swapped_controls_reverse_every_move():
    swapped = InterventionCurriculum(make("KeyDoor"), variables=[Variable("swapped", (1, 1))])
    nominal_env = make("KeyDoor")
    swapped.reset(seed=0), nominal_env.reset(seed=0)
    for move, opposite in [(2, 1), (4, 3), (0, 0), (3, 4)]:
        assert (nominal_env.step(move)[0] == swapped.step(opposite)[0]).all()


def test_integer_variable_includes_both_bounds():
    rng, variable = np.random.default_rng(0), Variable("x", (0, 2), whole="yes")
    assert {variable.sample("A", rng) for _ in range(40)} == {0, 1, 2}
    with pytest.raises(ValueError, match="integer"):
        Variable("x", (0, 1.5), whole=True)


def test_protocol_all_is_available_with_a_single_variable():
    def evaluate_protocol(name, variable):
        task = InterventionCurriculum(make("CartPole-v1"), variables=variable)
        return evaluate_protocols(lambda _: 0, task, protocols=name, episodes=3, progress=False)

    ((name, result),) = evaluate_protocol(
        "ALL b", Variable("length", a=(0.4, 0.6), b=(2, 3))
    ).items()
    assert name == "all B"
    assert [2 <= values["length"] <= 3 for values in result.values] == [True] * 3
    with pytest.raises(ValueError, match="no protocol 'all B'"):
        evaluate_protocol("all B", Variable("tau", a=(0.01, 0.02)))
