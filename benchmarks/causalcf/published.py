"""Evaluates the thesis author's four Pushing policies, and compares with the published scores."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.runner import Result, build_parser, filter_results, load_results, run_grid
from benchmarks.tables import Tables, format_table
from effectwrap import evaluate_protocols
from effectwrap.core.types import Array

NAME = "thesis_policies"
PUBLISHED_EPISODES = 200
PUBLISHED_SCORES = {
    "no_intervene": (0.98, 0.98, 0.98, 0.92, 0.58, 0.17, 0.02, 0.10, 0.03, 0.03, 0.31, 0.09),
    "intervene": (0.97, 0.97, 0.97, 0.76, 0.52, 0.94, 0.11, 0.49, 0.16, 0.16, 0.48, 0.15),
    "cf": (0.98, 0.98, 0.97, 0.96, 0.48, 0.98, 0.19, 0.44, 0.17, 0.15, 0.58, 0.34),
    "cf_iter": (0.98, 0.98, 0.98, 0.67, 0.54, 0.98, 0.22, 0.76, 0.28, 0.20, 0.67, 0.35),
}
"""Tom He's integrated fractional success on P0 to P11, from the files published with his thesis."""
PROTOCOLS = [f"P{index}" for index in range(12)]
_ROUNDING_TOLERANCE = 0.005


def compute_action(weights: dict[str, Array], observation: Array) -> Array:
    """Return the mean action of the published SAC actor with these `weights`."""
    activations = np.concatenate([observation, weights["causal_rep"]], dtype=np.float32)
    for layer in "01":
        activations = np.maximum(activations @ weights[f"w{layer}"] + weights[f"b{layer}"], 0)
    action: Array = np.tanh(activations @ weights["w2"] + weights["b2"])
    return action


def measure_policy(
    policy_directory: Path, agent: str, protocol: str, episodes: int, seed: int
) -> Result:
    policy = partial(
        compute_action, dict(np.load(policy_directory / f"pushing_{agent}.npz", allow_pickle=False))
    )
    episodes = 1 if protocol == "P0" else episodes  # P0 is deterministic
    scores = evaluate_protocols(
        policy, "Pushing", protocols=protocol, episodes=episodes, seed=seed, progress=False
    )
    return {"integrated": np.round(scores[protocol].integrated, 3).tolist()}


def build_tables(results_directory: Path) -> Tables:
    runs, rows = load_results(results_directory, NAME), []
    for agent, published in PUBLISHED_SCORES.items():
        means, differences = [], []
        for protocol, expected in zip(PROTOCOLS, published, strict=True):
            agent_runs = filter_results(runs, agent=agent, protocol=protocol)
            scores = np.concatenate([run["integrated"] for run in agent_runs])
            # The standard error of the difference, assuming equal standard deviations.
            standard_error = scores.std() * np.sqrt(1 / len(scores) + 1 / PUBLISHED_EPISODES)
            means.append(scores.mean())
            if abs(scores.mean() - expected) > 2 * standard_error + _ROUNDING_TOLERANCE:
                differences.append(f"{protocol}: {scores.mean():.2f} against {expected:.2f}")
        averages = (f"{np.mean(values):.2f}" for values in (means, published))
        rows.append([agent, *averages, "; ".join(differences)])
    header = ["Policy", "Our mean", "His mean", "Over two standard errors apart"]
    return {"thesis-policies": format_table(header, rows)}


def main() -> None:
    parser = build_parser(__doc__, seed_count=1)
    parser.add_argument("policies", type=Path, help="directory that contains pushing_<agent>.npz")
    parser.add_argument("--episodes", type=int, default=30)
    parser.add_argument(
        "--agents", nargs="+", choices=PUBLISHED_SCORES, default=list(PUBLISHED_SCORES)
    )
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=PROTOCOLS)
    options = parser.parse_args()
    axes = {"agent": options.agents, "protocol": options.protocols, "episodes": [options.episodes]}
    run_grid(NAME, partial(measure_policy, options.policies), options, **axes)


if __name__ == "__main__":
    main()
