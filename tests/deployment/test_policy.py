"""A standalone policy matches the wrapped agent: in memory, loaded from a file, and in ONNX."""

import io
import json
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation, TransformObservation
from safetensors import safe_open
from sb3_contrib import ARS, QRDQN, TQC, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from effectwrap import CausalRepWrapper, CheckpointError, StandalonePolicy, make, save
from effectwrap.checkpoint.files import read_checkpoint, write_checkpoint
from effectwrap.sb3 import VecCausalRep, VecControlledEffectBonus
from tests.toys import FAST_SETTINGS, Noise, Walker

ON_POLICY = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "learning_rate": 0.02}
OFF_POLICY = {"learning_starts": 48, "batch_size": 16, "buffer_size": 200, "learning_rate": 0.01}
SMALL_OFF_POLICY = OFF_POLICY | {"policy_kwargs": {"net_arch": [8]}}
FAST_LEARNING = FAST_SETTINGS | {"learning_rate": 0.02, "train_every": 8}
# An export's time grows with the encoder. test_control_loop.py exports the default one.
FAST_LEARNING |= {"size": 4, "history": 1}
make_pendulum = partial(make, "Pendulum-v1", max_episode_steps=45)
make_walker = partial(Walker, length=45)
IMAGE_SPACE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


class DoublingExtractor(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


def wrap_causal(venv, **settings):
    return VecCausalRep(venv, FAST_LEARNING, **settings)


wrap_constant = partial(wrap_causal, mode="constant")


def wrap_normalized(venv):
    return VecNormalize(wrap_causal(VecControlledEffectBonus(venv, FAST_SETTINGS)), clip_obs=2)


def wrap_sub_env(venv):
    return DummyVecEnv([lambda: CausalRepWrapper(venv.envs[0], FAST_LEARNING)])


def wrap_in_subprocess(venv):
    return SubprocVecEnv([lambda: CausalRepWrapper(venv.envs[0], FAST_LEARNING)], "fork")


CUSTOM_NETWORK = {"features_extractor_class": DoublingExtractor, "activation_fn": torch.nn.ELU}
FLAT_CASES = {
    "PPO": (PPO, make_pendulum, wrap_normalized, ON_POLICY | {"policy_kwargs": CUSTOM_NETWORK}),
    "gSDE": (PPO, make_pendulum, wrap_constant, ON_POLICY | {"use_sde": True}),
    "VecNormalize only": (A2C, make_pendulum, VecNormalize, {}),
    "SAC": (
        SAC,
        partial(make, "Hopper-v5", terminate_when_unhealthy=False, max_episode_steps=45),
        wrap_causal,
        OFF_POLICY,
    ),
    "TD3": (TD3, make_pendulum, lambda venv: VecFrameStack(wrap_causal(venv), 3), SMALL_OFF_POLICY),
    "TQC": (TQC, make_pendulum, wrap_constant, SMALL_OFF_POLICY),
    "CrossQ": (CrossQ, make_pendulum, partial(wrap_causal, slots=[[0, 1], [2]]), SMALL_OFF_POLICY),
    "DQN": (DQN, make_walker, lambda venv: wrap_normalized(VecFrameStack(venv, 2)), OFF_POLICY),
    "QRDQN": (QRDQN, make_walker, wrap_in_subprocess, OFF_POLICY),
    "ARS": (ARS, make_pendulum, wrap_sub_env, {"n_delta": 2, "zero_policy": False}),
    "LSTM": (
        RecurrentPPO,
        make_pendulum,
        wrap_normalized,
        ON_POLICY | {"policy_kwargs": {"lstm_hidden_size": 8}},
    ),
    "MultiDiscrete": (
        PPO,
        partial(Noise, None, spaces.MultiDiscrete([2, 3]), 45),
        wrap_causal,
        ON_POLICY,
    ),
    "MultiBinary": (PPO, partial(Noise, None, spaces.MultiBinary(2), 45), wrap_causal, ON_POLICY),
}
NON_FLAT_CASES = {
    "images": (
        PPO,
        partial(Noise, IMAGE_SPACE),
        lambda venv: wrap_causal(VecFrameStack(venv, 2)),
        ON_POLICY,
    ),
    "transposed": (
        PPO,
        partial(Noise, IMAGE_SPACE),
        lambda venv: wrap_causal(VecTransposeImage(venv)),
        ON_POLICY,
    ),
    "Dict": (
        PPO,
        partial(Noise, spaces.Dict(a=spaces.Box(-9, 9, (2,)), b=spaces.Discrete(3))),
        lambda venv: VecNormalize(wrap_causal(venv), norm_obs_keys=["a", "causal_rep"]),
        ON_POLICY,
    ),
    "Gymnasium frame stack": (
        PPO,
        lambda: FrameStackObservation(make_pendulum(), 2),
        wrap_causal,
        ON_POLICY,
    ),
}
# An export takes seconds, so these cover each stage, policy head and kind of observation once.
EXPORTED_CASES = {"gSDE", "TD3", "TQC", "DQN", "LSTM", "images", "Dict"}


def train_model(algorithm, make_env, wrap_env, options):
    env = wrap_env(DummyVecEnv([make_env]))
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else policy
    return algorithm(policy, env, seed=0, **options).learn(64)


def collect_model_actions(model):
    def record_action(local_variables, _):
        actions.append(local_variables["actions"][0])

    actions, env = [], model.get_env()
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().training = False
    env.seed(3)
    evaluate_policy(model, env, 2, callback=record_action, warn=False)
    return actions


def collect_actions(policy, env):
    actions = []
    for seed in (3, None):
        (observation, _), done = env.reset(seed=seed), False
        policy.reset()
        while not done:
            actions.append(policy(observation))
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            done = terminated or truncated
    return actions


class OnnxPolicy:
    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)

    def reset(self):
        self.memory = np.zeros(self.session.get_inputs()[-1].shape, np.float32)

    def __call__(self, observation, applied_action=None):
        arrays = observation if isinstance(observation, dict) else {"observation": observation}
        inputs = {"memory": self.memory}
        for entry in self.session.get_inputs()[:-1]:
            dtype = entry.type.removeprefix("tensor(")[:-1].replace("float", "float32")
            inputs[entry.name] = np.array([arrays[entry.name]], dtype)
        if applied_action is not None:
            inputs["applied_action"] = np.float32([applied_action])
        names = [entry.name for entry in self.session.get_outputs()]
        self.outputs = dict(zip(names, self.session.run(names, inputs), strict=True))
        self.memory = self.outputs["next_memory"]
        return self.outputs["action"][0]


@pytest.mark.parametrize("name", [*FLAT_CASES, *NON_FLAT_CASES])
@pytest.mark.slow
def test_actions_match_wrapped_model(name, tmp_path):
    case = (FLAT_CASES | NON_FLAT_CASES)[name]
    model, make_env = train_model(*case), case[1]
    expected = collect_model_actions(model)
    model.save(file := io.BytesIO())
    StandalonePolicy(model).save(tmp_path / "policy")
    policies = [StandalonePolicy(model), StandalonePolicy.load(tmp_path / "policy")]
    if name != "VecNormalize only":
        policies.append(StandalonePolicy(type(model).load(file)))
    for policy in policies:
        assert policy.observation_space == make_env().observation_space
        np.testing.assert_array_equal(collect_actions(policy, make_env()), expected)
    if name in EXPORTED_CASES:
        policies[1].export_onnx(tmp_path / "policy.onnx")
        actions = collect_actions(OnnxPolicy(tmp_path / "policy.onnx"), make_env())
        np.testing.assert_allclose(actions, expected, atol=2e-3)
    model.get_env().close()


def test_sampled_actions_cover_exactly_the_action_mask():
    model = train_model(MaskablePPO, make_walker, wrap_causal, ON_POLICY)
    policy = StandalonePolicy(model, deterministic=False)
    masks = np.array([True, False, False, True])
    assert {int(policy(np.zeros(4), action_masks=masks)) for _ in range(50)} == {0, 3}


def test_policy_is_independent_of_model_and_preserves_global_rng(tmp_path):
    model = train_model(*FLAT_CASES["PPO"])
    rng_state = torch.get_rng_state()
    (policy := StandalonePolicy(model)).save(tmp_path / "policy")
    assert torch.equal(torch.get_rng_state(), rng_state)
    before = collect_actions(policy, make_pendulum())
    model.learn(64)
    np.testing.assert_array_equal(collect_actions(policy, make_pendulum()), before)


def test_file_is_safetensors_and_references_only_torch_modules(tmp_path):
    StandalonePolicy(train_model(*FLAT_CASES["PPO"])).save(path := tmp_path / "policy.safetensors")
    with safe_open(path, "numpy") as file:
        assert set(json.loads(file.metadata()["manifest"])) == {"policy", "pipeline", "causalcf"}
    stored = read_checkpoint(path)
    stored["policy"][0].description["class"] = {"class": ["builtins", "dict"]}
    write_checkpoint(path, stored)
    with pytest.raises(CheckpointError, match=r"requires the torch module class builtins\.dict"):
        StandalonePolicy.load(path)
    save(CausalRepWrapper(make_walker()), path)
    with pytest.raises(CheckpointError, match="contains no policy"):
        StandalonePolicy.load(path)


def test_unsupported_models_and_invalid_observations_are_rejected(tmp_path):
    model = PPO(
        "MlpPolicy",
        NormalizeObservation(CausalRepWrapper(make_walker(), FAST_SETTINGS)),
        **ON_POLICY,
    )
    with pytest.raises(ValueError, match="trained under a NormalizeObservation"):
        StandalonePolicy(model.learn(32))
    train_model(*FLAT_CASES["VecNormalize only"]).save(file := io.BytesIO())
    with pytest.raises(ValueError, match=r"VecNormalize\.load"):
        StandalonePolicy(A2C.load(file))
    with pytest.raises(ValueError, match="never trained"):
        StandalonePolicy(PPO("MlpPolicy", CausalRepWrapper(make_walker())))
    activation = {"activation_fn": lambda: torch.nn.ReLU()}
    with pytest.raises(ValueError, match="requires pickle"):
        StandalonePolicy(PPO("MlpPolicy", make_walker(), policy_kwargs=activation)).save(
            tmp_path / "p"
        )
    policy = StandalonePolicy(PPO("MlpPolicy", env := gym.make("CartPole-v1")))
    for invalid, message in (
        (env.reset(), "Pass only the observation"),
        (np.zeros((1, 4)), "shape"),
    ):
        with pytest.raises(ValueError, match=message):
            policy(invalid)


def test_normalization_statistics_come_from_latest_training_env():
    first_env = VecNormalize(VecControlledEffectBonus(DummyVecEnv([make_pendulum]), FAST_SETTINGS))
    model = PPO("MlpPolicy", first_env, seed=0, **ON_POLICY).learn(32)
    model.set_env(second_env := VecNormalize(DummyVecEnv([partial(make_pendulum, g=1.0)])))
    model.learn(32).save(io.BytesIO())
    model.learn(64, reset_num_timesteps=False).save(file := io.BytesIO())
    observation = np.float32([0.6, 0.8, 1])
    expected = model.predict(second_env.normalize_obs(observation), deterministic=True)[0]
    np.testing.assert_allclose(StandalonePolicy(PPO.load(file))(observation), expected, atol=1e-6)


class HalveAction(gym.Wrapper):
    def step(self, action):
        return self.env.step(action / 2)


class VecHalveObservation(VecEnvWrapper):
    def reset(self):
        return self.venv.reset() / 2

    def step_wait(self):
        observations, *rest = self.venv.step_wait()
        return observations / 2, *rest


@pytest.mark.parametrize(
    "build_env",
    [
        lambda: HalveAction(CausalRepWrapper(make_pendulum(), FAST_SETTINGS)),
        lambda: wrap_causal(VecHalveObservation(DummyVecEnv([make_pendulum]))),
    ],
)
def test_warning_names_omitted_wrapper(build_env):
    model = PPO("MlpPolicy", build_env(), **ON_POLICY).learn(32)
    with pytest.warns(UserWarning, match="HalveAction|VecHalveObservation"):
        StandalonePolicy(model)


def test_export_rejects_observations_that_need_float64(tmp_path):
    space = spaces.Box(-np.inf, np.inf, (3,), float)
    offset_env = TransformObservation(make_pendulum(), lambda o: o.astype(float) / 200 + 5e6, space)
    policy = StandalonePolicy(
        PPO("MlpPolicy", CausalRepWrapper(offset_env, FAST_LEARNING), **ON_POLICY).learn(64)
    )
    with pytest.raises(ValueError, match="float32"):
        policy.export_onnx(tmp_path / "policy.onnx")


def test_file_keeps_the_dtype_of_discrete_actions(tmp_path):
    space = spaces.MultiDiscrete([2, 3], np.int8)
    StandalonePolicy(A2C("MlpPolicy", Noise(action_space=space))).save(tmp_path / "policy")
    assert StandalonePolicy.load(tmp_path / "policy").action_space == space
