"""The documentation's code gives valid results, its links resolve, and the API page is complete."""

import inspect
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from matplotlib.image import imread
from PIL import Image
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import effectwrap
import effectwrap.evaluation

PAGES = [
    Path("README.md"),
    Path("CHANGELOG.md"),
    Path("CONTRIBUTING.md"),
    *sorted(Path("docs").rglob("*.md")),
]
STEP_BUDGET = 200  # replaces each literal such as 100_000 in a page's code
BONUS_UPDATES, REPRESENTATION_UPDATES = "cen_updates", "causalcf_updates"
CURRICULUM_EPISODES = "curriculum_episodes"
PAGE_CHECKS = {}


@dataclass
class PageRun:
    """The results of one page's Python blocks. Their files are in the working directory."""

    variables: dict = field(default_factory=dict)
    """The globals that all blocks share."""
    printed: list = field(default_factory=list)
    """The arguments of each `print` call, as a tuple."""
    models: list = field(default_factory=list)
    """The model of each `learn` call."""


def extract_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", text := page.read_text("utf-8"), re.MULTILINE)
    slugs = {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}
    return slugs | set(re.findall(r"^::: (\S+)", text, re.MULTILINE))  # API reference entries


def run_blocks(blocks, monkeypatch):
    """Execute `blocks` in one namespace, with reduced training budgets."""
    run, original_init, original_learn = PageRun(), PPO.__init__, PPO.learn

    def init_with_short_rollouts(model, *args, **kwargs):
        original_init(model, *args, **kwargs | {"n_steps": 32, "batch_size": 32, "n_epochs": 1})

    def learn_and_record(model, steps, *args, **kwargs):
        run.models.append(model)
        return original_learn(model, steps if steps < 10_000 else STEP_BUDGET, *args, **kwargs)

    def record_print(*values, **options):
        print(*values, **options)
        run.printed.append(values)

    monkeypatch.setattr(PPO, "__init__", init_with_short_rollouts)
    monkeypatch.setattr(PPO, "learn", learn_and_record)
    monkeypatch.setattr(effectwrap, "collect", partial(effectwrap.collect, steps=STEP_BUDGET))
    monkeypatch.setattr(effectwrap, "fit_cen", partial(effectwrap.fit_cen, updates=20))
    run.variables["print"] = record_print
    for block in blocks:
        exec(re.sub(r"\b\d+_000\b", str(STEP_BUDGET), block), run.variables)
    return run


def assert_trained(model, *counters):
    """Assert that PPO made updates, and that these metrics of its env's wrappers are positive."""
    assert model.num_timesteps >= STEP_BUDGET
    assert model.policy.optimizer.state
    assert np.isfinite(model.policy.parameters_to_vector()).all()
    for counter in counters:
        assert effectwrap.metrics(model.get_env())[counter] > 0, counter


def assert_same_weights(model, expected_model):
    assert model is not expected_model
    np.testing.assert_array_equal(
        model.policy.parameters_to_vector(), expected_model.policy.parameters_to_vector()
    )


def assert_same_actions(policy, expected_policy, observations):
    policy.reset()
    expected_policy.reset()
    for observation in observations:
        np.testing.assert_array_equal(policy(observation), expected_policy(observation))


def assert_finite(values, shape):
    assert np.shape(values) == shape
    assert np.isfinite(values).all()


def assert_scores(results, protocols, episode_count):
    assert list(results) == protocols
    for score in results.values():
        assert_finite(score.returns, (episode_count,))
        assert score.interval[0] <= score.mean <= score.interval[1]


def assert_nonblank_images(*paths):
    for path in paths:
        assert imread(path)[..., :3].std() > 0.01, path


def register_check(page):
    """Register a function that asserts on the `PageRun` of `page`."""
    return partial(PAGE_CHECKS.setdefault, Path(page))


@register_check("README.md")
def check_readme(run):
    (maze_model, model), [((success_rate, _),)] = run.models, run.printed
    assert_trained(maze_model, BONUS_UPDATES)
    assert 0 <= success_rate <= 1  # the task's own reward, with no bonus
    assert_trained(model, BONUS_UPDATES, REPRESENTATION_UPDATES)
    assert set(model.observation_space) == {"observation", "causal_rep"}


@register_check("docs/search.md")
def check_search_page(run):
    (model,), [(best_returns,)] = run.models, run.printed
    assert best_returns == [1]
    assert_trained(model, "path_failure_rate")
    assert_nonblank_images("search.png")
    assert Image.open("path.gif").n_frames > 37


@register_check("docs/adaptive.md")
def check_adaptive_page(run):
    (model,), [(ranges,)] = run.models, run.printed
    assert_trained(model, CURRICULUM_EPISODES, "adaptive_score")
    assert set(ranges) == {"masscart", "masspole", "length", "gravity", "force_mag"}
    low, high = ranges["gravity"]
    assert 7 <= low <= high <= 12


@register_check("docs/agents.md")
def check_agents_page(run):
    saved_model, resumed_model = run.models
    assert_trained(resumed_model, BONUS_UPDATES, REPRESENTATION_UPDATES)
    assert resumed_model.num_timesteps == 2 * saved_model.num_timesteps
    saved_metrics, resumed_metrics = (effectwrap.metrics(model.get_env()) for model in run.models)
    restored_metrics = effectwrap.metrics(run.variables["eval_env"])
    for counter in (BONUS_UPDATES, REPRESENTATION_UPDATES):
        assert resumed_metrics[counter] >= saved_metrics[counter] > restored_metrics[counter] == 0
    [((mean_return, return_std),)] = run.printed
    assert -np.inf < mean_return < 0 < return_std


@register_check("docs/architecture.md")
def check_architecture_page(run):
    assert run.printed == [(0.5, {"limit_clip_count": 1})]
    venv = run.variables["VecRewardLimit"](make_vec_env("CartPole-v1", 2), reward_limit=0.25)
    envs = run.variables["VectorRewardLimit"](gymnasium.make_vec("CartPole-v1", 2))
    envs.reward_limit = 0.25
    effectwrap.save(run.variables["env"], "limit")
    for env in (venv, envs):
        effectwrap.load(env, "limit")
        env.reset()
        assert env.step(np.zeros(2, int))[1].tolist() == [0.25, 0.25]
        assert effectwrap.metrics(env) == {"limit_clip_count": 3}


@register_check("docs/causalcf.md")
def check_causalcf_page(run):
    (model,), [(results,)] = run.models, run.printed
    assert_trained(model)
    assert effectwrap.metrics(run.variables["env"])[REPRESENTATION_UPDATES] == 20  # frozen in learn
    assert_scores(results, ["P5"], episode_count=2)
    assert 0 <= results["P5"].mean <= 1


@register_check("docs/causalworld.md")
def check_causalworld_page(run):
    [(fractional_success,)] = run.printed
    assert 0.5 < fractional_success <= 1
    assert_finite(run.variables["observation"], (56,))


@register_check("docs/cen.md")
def check_cen_page(run):
    (score,), *mask_sizes = run.printed
    assert score.steps == 500
    assert 0 <= score.f1 <= 1
    assert 0 < score.every_changed_pixel < 1
    assert_finite(mask_sizes, (5, 2))
    with Image.open("blame.gif") as animation:
        assert animation.n_frames > 1
    model, env = run.variables["model"], run.variables["env"]
    assert effectwrap.metrics(env)[BONUS_UPDATES] == 20
    transition = env.reset(seed=0)[0], 3, env.step(3)[0]
    expected_effect = model.explain(*transition).normal
    assert expected_effect.any()
    np.testing.assert_array_equal(env.explain(*transition).normal, expected_effect)


@register_check("docs/causal.md")
def check_causal_page(run):
    (model,), [(edges,), (ranking,)] = run.models, run.printed
    assert_trained(model, REPRESENTATION_UPDATES)
    assert {("action[0]", "velocity"), ("velocity", "position")} <= set(edges)
    assert ranking.keys() == {"m", "g"}
    assert max(ranking, key=ranking.get) in run.variables["env"].reset()[1]["intervention"]
    assert_nonblank_images("probe.png", "graph.png", "ranking.png")


@register_check("docs/deployment.md")
def check_deployment_page(run):
    (_, model), policy, session = run.models, run.variables["policy"], run.variables["session"]
    ((estimates, anomaly_score),) = run.printed
    assert 0.5 < estimates["m"][0] < 1.5
    assert anomaly_score > 0
    assert_trained(model, REPRESENTATION_UPDATES)
    observations = np.random.default_rng(0).uniform(-1, 1, (5, 3)).astype(np.float32)
    assert_same_actions(policy, effectwrap.StandalonePolicy(model), observations)
    policy.reset()
    memory = np.zeros_like(run.variables["memory"])
    for observation in observations:
        inputs = {"observation": observation[None], "memory": memory}
        actions, memory = session.run(["action", "next_memory"], inputs)
        np.testing.assert_allclose(actions[0], policy(observation), atol=1e-4)


@register_check("docs/exploration.md")
def check_exploration_page(run):
    (model, custom_model), [(novelty, mask_shape), (batch_shape,)] = run.models, run.printed
    assert_trained(model, BONUS_UPDATES, "cen_coverage")
    assert 0 <= novelty <= 1
    assert mask_shape == model.observation_space.shape
    assert batch_shape == (4, *mask_shape)
    info = run.variables["info"]
    assert run.variables["reward"] == info["extrinsic_reward"] + info["intrinsic_reward"]
    assert (
        run.variables["env"].component.settings.novelty.counts.sum() == custom_model.num_timesteps
    )


@register_check("docs/interventions.md")
def check_interventions_page(run):
    [(intervention,)] = run.printed
    assert set(intervention) == {"m"}  # the other stages start later
    assert 0.7 <= intervention["m"] <= 1.3
    assert run.variables["info"]["intervention"] == {"m": 2.0, "action_delay": 1}
    assert run.variables["env"].unwrapped.m == 2.0


@register_check("docs/protocols.md")
def check_protocols_page(run):
    results, (_, (means, intervals)) = run.variables["results"], run.printed
    assert_scores(results, ["P0", "P5"], episode_count=3)
    assert results["P0"].mean > 0.9
    assert effectwrap.evaluation.ProtocolResults.load("scores.json") == results
    assert_finite(means, (2, 2))
    assert_finite(intervals, (2, 2, 2))
    assert_nonblank_images("bars.png", "delay.png")


@register_check("docs/recipes.md")
def check_recipes_page(run):
    minigrid_model, atari_model, pretrained_model, _, hopper_model, *other_models = run.models
    saved_model, resumed_model, *ablations = other_models
    assert pretrained_model.get_env().get_attr("task_weight") == [1]
    for model in (pretrained_model, run.variables["dqn"], run.variables["her"]):
        assert effectwrap.metrics(model.get_env())[BONUS_UPDATES] > 0
    rewards = run.variables["her"].replay_buffer.sample(100).rewards
    assert (rewards != rewards.round()).any()  # the task's are 0 and -1
    (hopper_results,), (loop_metrics,), *ablation_returns = run.printed
    assert_trained(minigrid_model, BONUS_UPDATES)
    assert_trained(atari_model, BONUS_UPDATES)
    assert_trained(hopper_model, REPRESENTATION_UPDATES, CURRICULUM_EPISODES)
    assert_scores(hopper_results, ["none", "all A", "all B"], episode_count=3)

    assert min(loop_metrics[BONUS_UPDATES], loop_metrics[REPRESENTATION_UPDATES]) > 0
    assert Path("run1.safetensors").is_file()

    assert_trained(resumed_model, BONUS_UPDATES, REPRESENTATION_UPDATES)
    assert resumed_model.num_timesteps == 2 * saved_model.num_timesteps

    metrics = [effectwrap.metrics(model.get_env()) for model in ablations]
    assert [row[BONUS_UPDATES] > 0 for row in metrics] == [True, True, False, True]
    assert [row["cen_scale"] > 0 for row in metrics] == [True, True, True, False]
    assert_finite([mean_return for _, mean_return in ablation_returns], (4,))


@register_check("docs/representation.md")
def check_representation_page(run):
    (model,), [(forecast,), (upright_forecast,), (report,)] = run.models, run.printed
    assert_trained(model, REPRESENTATION_UPDATES)
    assert model.observation_space.shape == (3 + 16,)
    assert_finite([forecast, upright_forecast], (2, 8, 3))
    assert not np.allclose(forecast, upright_forecast)
    assert_finite([report.r2()["m"], report.r2()["g"]], (2, 3))
    assert_nonblank_images("what_if.png", "probe.png")


@register_check("docs/stacking.md")
def check_stacking_page(run):
    (model,) = run.models
    assert_trained(model, BONUS_UPDATES, REPRESENTATION_UPDATES)
    assert "adaptive_reach" in effectwrap.metrics(model.get_env())
    assert_finite(model.get_vec_normalize_env().obs_rms.mean, (2 * 3 + 16,))


@register_check("docs/usage.md")
def check_usage_page(run):
    (model,) = run.models
    assert_trained(model, BONUS_UPDATES, REPRESENTATION_UPDATES, CURRICULUM_EPISODES)
    for name in ("best_model", "rl_model_2000_steps", "rl_model_4000_steps"):
        assert Path(f"run/{name}.zip").is_file()
        assert Path(f"run/{name}.effectwrap.safetensors").is_file()
    assert effectwrap.metrics(run.variables["model"].get_env())[REPRESENTATION_UPDATES] > 0


@register_check("docs/variables.md")
def check_variables_page(run):
    [(intervention,)] = run.printed
    assert set(intervention) == {"mass:torso", "motor:bfoot"}  # the first push comes later
    assert 0.7 <= intervention["mass:torso"] <= 1.3
    assert intervention["motor:bfoot"] in (0, 1)


@register_check("docs/tutorials/exploration.md")
def check_exploration_tutorial(run):
    (plain_model, bonus_model), loaded_model = run.models, run.variables["model"]
    assert_trained(plain_model)
    assert_trained(bonus_model, BONUS_UPDATES)
    assert_same_weights(loaded_model, bonus_model)
    loaded_metrics = effectwrap.metrics(loaded_model.get_env())
    assert loaded_metrics[BONUS_UPDATES] == effectwrap.metrics(bonus_model.get_env())[BONUS_UPDATES]
    assert_nonblank_images("corridor_curves.png", "corridor_blame.png")


@register_check("docs/tutorials/robustness.md")
def check_robustness_tutorial(run):
    (blind_model, model), final_position = run.models, run.variables["observation"][0]
    assert [line[1].split()[0] for line in run.printed[::2]] == ["wiring"] * 4
    assert_trained(blind_model, CURRICULUM_EPISODES)
    assert_trained(model, REPRESENTATION_UPDATES, CURRICULUM_EPISODES)
    blind_results, results = run.variables["results"].values()
    for scores in (blind_results, results):
        assert_scores(scores, ["none", "wiring A", "all A", "mass B"], episode_count=20)
    assert all(1.5 <= values["mass"] <= 3 for values in results["mass B"].values)
    assert np.isfinite(final_position)
    observations = np.random.default_rng(0).uniform(-1, 1, (5, 2)).astype(np.float32)
    assert_same_actions(run.variables["policy"], effectwrap.StandalonePolicy(model), observations)
    assert_nonblank_images("puck_probe.png", "puck_scores.png")


@pytest.mark.parametrize(
    "page", sorted({*filter(extract_python_blocks, PAGES), *PAGE_CHECKS}), ids=str
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_page_code_gives_valid_results(page, tmp_path, monkeypatch):
    assert page in PAGE_CHECKS, f"{page} has Python blocks but no check. Use @register_check."
    blocks = extract_python_blocks(page)
    assert blocks, f"{page} has a check but no Python blocks. Remove the check."
    monkeypatch.chdir(tmp_path)
    PAGE_CHECKS[page](run_blocks(blocks, monkeypatch))


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", page.read_text("utf-8")):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        assert not anchor or anchor in extract_anchors(target), link


@pytest.mark.parametrize(
    "module", [effectwrap, effectwrap.sb3, effectwrap.vector, effectwrap.evaluation]
)
def test_api_reference_lists_every_public_name(module):
    reference = Path("docs/api.md").read_text("utf-8")
    names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    assert [name for name in names if not re.search(rf"::: .*\.{name}\n", reference)] == []


def test_zoo_recipe_matches_example_config():
    entry = Path("examples/zoo.yml").read_text("utf-8").split("\n", 2)[2]
    assert entry in Path("docs/recipes.md").read_text("utf-8")
