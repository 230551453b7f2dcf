"""`find_probe`, `ProbeWrapper`, `discover_graph` and `rank_variables`."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C

from benchmarks.robustness.causal_envs import DistantBlock, RandomGraph
from effectwrap import (
    CausalRepWrapper,
    InterventionCurriculum,
    ProbeWrapper,
    Stage,
    StandalonePolicy,
    Variable,
    discover_graph,
    find_probe,
    make,
    rank_variables,
)
from tests.deployment.test_policy import OnnxPolicy, collect_actions
from tests.toys import FAST_SETTINGS, Noise


class TwoSprings(gym.Env):
    """Each direction of the action reveals one variable, and the first has the larger effect."""

    observation_space = gym.spaces.Box(-9, 9, (2,), float)
    action_space = gym.spaces.Discrete(3, start=-1)
    causal_variables = tuple(Variable(name, {"choice": [1, 2]}) for name in ("right", "left"))
    right = left = 1

    def reset(self, *, seed=None, options=None):
        return np.zeros(2), {}

    def step(self, action):
        return (
            np.array([self.right * (action > 0), self.left * (action < 0)], float),
            0,
            False,
            False,
            {},
        )


class Ishigami(gym.Env):
    """Its one reward is the standard test function of Sobol indices."""

    observation_space = action_space = gym.spaces.Discrete(1)
    causal_variables = tuple(Variable(name, (-np.pi, np.pi)) for name in "xyzw")
    x = y = z = w = 0.0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        reward = np.sin(self.x) * (1 + 0.1 * self.z**4) + 7 * np.sin(self.y) ** 2
        return 0, reward, True, False, {}


@pytest.mark.slow
def test_probe_reaches_a_block_that_chance_misses_and_separates_its_masses(tmp_path):
    variables = [Variable("mass", {"choice": [0.5, 2]})]
    probe = find_probe(DistantBlock(), 12_000, variables=variables, length=20, progress=False)
    assert probe.steps <= 12_000
    masses = [{values["mass"] for values in cluster.values} for cluster in probe.clusters]
    assert sorted(map(list, masses)) == [[0.5], [2]]
    env = DistantBlock()
    for env.mass in (0.5, 2):
        observations = [env.reset(seed=probe.seed)[0], *(env.step(x)[0] for x in probe.actions)]
        assert masses[probe.classify(observations)] == {env.mass}
    assert len(probe.plot(tmp_path / "probe.png").axes[0].lines) == 48


def test_each_cluster_gets_a_probe_for_the_other_variable():
    probe = find_probe(TwoSprings(), 2000, length=1, progress=False)
    leaves = [leaf for cluster in probe.clusters for leaf in cluster.probe.clusters]
    variants = [{tuple(values.values()) for values in leaf.values} for leaf in leaves]
    assert sorted(map(list, variants)) == [[(1, 1)], [(1, 2)], [(2, 1)], [(2, 2)]]
    assert probe.silhouette == 1
    with pytest.raises(ValueError, match=r"CausalRepWrapper appends.*\(18,\).*\(2,\)\.$"):
        probe.classify([CausalRepWrapper(TwoSprings()).reset()[0]])


def test_variable_without_effect_gives_one_cluster():
    variables = [Variable("screen_dim", (100, 200))]
    probe = find_probe("Pendulum-v1", 400, variables=variables, length=2, progress=False)
    assert (len(probe.clusters), probe.silhouette) == (1, 0)
    with pytest.raises(ValueError, match="steps must be"):
        find_probe("Pendulum-v1", 400, progress=False)


@pytest.mark.slow
def test_deployed_policy_runs_the_probe_as_in_training(tmp_path):
    def make_task():
        return make("Pendulum-v1", max_episode_steps=45)

    probe = [2, -2, 0.5]
    env = CausalRepWrapper(ProbeWrapper(make_task(), probe), FAST_SETTINGS, size=2, history=1)
    model = A2C("MlpPolicy", env, seed=0).learn(100)
    assert StandalonePolicy(model, probe=[1])(np.zeros(3)) == 1
    model.save(tmp_path / "agent")
    StandalonePolicy(A2C.load(tmp_path / "agent")).save(tmp_path / "policy")
    (policy := StandalonePolicy.load(tmp_path / "policy")).export_onnx(tmp_path / "policy.onnx")
    actions = np.ravel(collect_actions(policy, make_task()))
    assert actions[:3].tolist() == actions[45:48].tolist() == probe
    graph_actions = collect_actions(OnnxPolicy(tmp_path / "policy.onnx"), make_task())
    np.testing.assert_allclose(np.ravel(graph_actions), actions, atol=1e-3)
    policy.reset()
    observation = env.reset(seed=0)[0]
    for step in range(6):
        expected = policy(observation[:3])
        observation, *_, info = env.step(
            action := model.predict(observation, deterministic=True)[0]
        )
        assert info["is_probe"] == (step < 3)
        np.testing.assert_allclose(info.get("applied_action", action), expected)


@pytest.mark.parametrize("probe", [[], [3.0], [[0, 0]], "left", None])
def test_invalid_probe_is_rejected(probe):
    with pytest.raises(ValueError, match="sequence of actions"):
        ProbeWrapper(make("Pendulum-v1"), probe)


@pytest.mark.slow
def test_graph_has_the_true_edges(tmp_path):
    graph = discover_graph(env := RandomGraph(5, seed=0), 5000, progress=False)
    assert set(graph.edges) == env.get_true_edges()
    assert [*graph.strengths.values()] == sorted(graph.strengths.values(), reverse=True)
    labels = {text.get_text() for text in graph.plot(tmp_path / "graph.png").axes[0].texts}
    assert labels == {name for edge in graph.edges for name in edge}


class Timer(gym.Env):
    """Shows a variable, the time and a constant, beside a position that the action moves."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    feature_names = "shown goal", "time", "constant", "position"
    causal_variables = (Variable("goal", (1, 2)),)
    goal = 1.0

    def reset(self, *, seed=None, options=None):
        self.state = np.float32([self.goal, 0, 0.3, 0])
        return self.state, {}

    def step(self, action):
        self.state = np.float32([self.goal, *self.state[1:] + np.array([0.1, 0, action[0]])])
        return self.state, 0, False, False, {}


@pytest.mark.slow
def test_feature_whose_change_is_constant_is_its_own_unit():
    strengths = discover_graph(Timer(), 3000, progress=False).strengths
    assert strengths.pop(("position", "position")) > 1
    edges = ("goal", "shown goal"), ("action[0]", "position"), ("time",) * 2, ("shown goal",) * 2
    assert strengths == pytest.approx(dict.fromkeys(edges, 1), abs=0.3)


def test_share_from_few_samples_is_at_most_one():
    rankings = [
        rank_variables(lambda _: 0, Ishigami(), samples=4, seed=seed, progress=False)
        for seed in range(8)
    ]
    assert max(max(ranking.values()) for ranking in rankings) == 1


def test_graph_rejects_an_env_that_is_not_repeatable():
    class Unseeded(Noise):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    with pytest.raises(ValueError, match="not repeatable"):
        discover_graph(Unseeded(), progress=False)


def test_ranking_has_the_analytic_indices_and_selects_variables(tmp_path):
    ranking = rank_variables(lambda _: 0, Ishigami(), samples=512, progress=False)
    assert list(ranking) == ["x", "y", "z", "w"]
    assert ranking == pytest.approx({"x": 0.558, "y": 0.442, "z": 0.244, "w": 0}, abs=0.06)
    assert len(ranking.plot(tmp_path / "ranking.png").axes[0].patches) == 4
    for options in ({"stages": ranking}, {"stages": Stage(ranking)}, {"variables": ranking}):
        _, info = InterventionCurriculum(Ishigami(), **options).reset()
        assert list(info["intervention"]) == ["x", "y", "z"]
