import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from effectwrap import CausalRepWrapper, ControlledEffectBonus, make
from effectwrap.sb3 import VecCausalRep, VecControlledEffectBonus
from effectwrap.spaces.actions import ActionEncoder
from effectwrap.spaces.layout import Layout
from effectwrap.spaces.parts import Wrapping
from tests.toys import (
    FAST_SETTINGS,
    Noise,
    Walker,
    get_weights,
    make_learner_stack,
    run_random_steps,
    run_random_vec_steps,
)

sides, floats = st.integers(1, 30), st.sampled_from([np.float32, np.float64])
leaves = st.one_of(
    st.builds(lambda n, t: spaces.Box(-1e6, 1e6, (n,), t), sides, floats),
    st.builds(lambda h, w: spaces.Box(0, 255, (h, w, 3), np.uint8), sides, sides),
    st.builds(lambda h, w, t: spaces.Box(0, 1, (2, h, w), t), sides, sides, floats),
    st.builds(lambda h, w: spaces.Box(0, 9, (h, w), np.int64), sides, sides),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), sides, st.integers(-3, 3)),
    st.sampled_from([spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(4), spaces.Box(0, 1, ())]),
)
dicts = st.builds(lambda a, b: spaces.Dict(a=a, b=b), leaves, leaves)
tuples = st.builds(lambda a, b: spaces.Tuple([a, b, spaces.Text(3)]), leaves, leaves | dicts)
observation_spaces = leaves | dicts | tuples | st.builds(lambda a: spaces.Dict(a=a), dicts | tuples)
ACTION_SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.Discrete(50),
    spaces.MultiDiscrete([[2, 3], [4, 5]]),
    spaces.MultiBinary(3),
    spaces.MultiBinary((2, 4)),
    spaces.Box(-2, 3, (2, 2)),
    spaces.Box(-np.inf, np.inf, (1,)),
]


def get_shapes(value):
    if isinstance(value, dict):
        return {key: get_shapes(member) for key, member in value.items()}
    return [get_shapes(member) for member in value] if isinstance(value, tuple) else np.shape(value)


@given(observation_spaces, st.sampled_from(ACTION_SPACES), st.integers(1, 9), st.booleans())
@pytest.mark.slow
def test_both_networks_learn_on_any_spaces(observation_space, action_space, length, bonus_outside):
    env = Noise(observation_space, action_space, length)
    if bonus_outside:
        env = bonus = ControlledEffectBonus(
            rep := CausalRepWrapper(env, FAST_SETTINGS), FAST_SETTINGS
        )
    else:
        env = rep = CausalRepWrapper(
            bonus := ControlledEffectBonus(env, FAST_SETTINGS), FAST_SETTINGS
        )
    before = get_weights(bonus), get_weights(rep)
    for observation, reward, *_ in run_random_steps(env, 24):
        assert observation in env.observation_space
        assert np.isfinite(reward)
    assert (get_weights(bonus) != before[0]).any()
    assert (get_weights(rep) != before[1]).any()
    sample = bonus.observation_space.sample
    explanation = bonus.explain(sample(), action_space.sample(), sample())
    assert (
        get_shapes(explanation.mask) == get_shapes(explanation.controlled) == get_shapes(sample())
    )


@pytest.mark.parametrize(
    ("shape", "wrapping", "expected"),
    [
        ((64, 48, 3), Wrapping(), "1 x image (64, 48, 3)"),
        ((3, 64, 48), Wrapping(), "1 x image (64, 48, 3)"),
        ((20, 7, 7), Wrapping(), "1 x image (7, 7, 20)"),
        ((4, 84, 84), Wrapping(4), "3 x image (84, 84, 1)"),
        ((84, 84, 4), Wrapping(4), "3 x image (84, 84, 1)"),
        ((84, 84, 6), Wrapping(2, concatenated=True), "2 x image (84, 84, 3)"),
        ((2, 3, 40, 40), Wrapping(), "2 x image (40, 40, 3)"),
        ((8,), Wrapping(4, concatenated=True), "3 x vector (2,)"),
        ((8,), Wrapping(4), "1 x vector (8,)"),
    ],
)
def test_layout_infers_frames_and_channel_order(shape, wrapping, expected):
    assert Layout(spaces.Box(0, 255, shape, np.uint8), wrapping).describe() == expected


def make_walker_vec_env():
    return DummyVecEnv([Walker])


@pytest.mark.parametrize(
    "make_stack",
    [
        lambda: DummyVecEnv([lambda: FrameStackObservation(Walker(), 2)]),
        lambda: DummyVecEnv([lambda: FrameStackObservation(CausalRepWrapper(Walker()), 2)]),
        lambda: VecCausalRep(DummyVecEnv([lambda: FrameStackObservation(Walker(), 2)])),
        lambda: VecFrameStack(make_walker_vec_env(), 2),
        lambda: VecFrameStack(VecCausalRep(make_walker_vec_env()), 2),
        lambda: VecCausalRep(VecFrameStack(make_walker_vec_env(), 2)),
    ],
)
def test_cen_reads_base_env_frames_through_any_frame_stack(make_stack):
    env = VecControlledEffectBonus(make_stack())
    base_frames = [step[0] for step in run_random_vec_steps(make_walker_vec_env(), 3)]
    (frames,) = env.component.layout.read(run_random_vec_steps(env, 3)[-1][0])
    np.testing.assert_array_equal(frames[0], np.concatenate(base_frames[-2:]))


@pytest.mark.slow
def test_channel_order_does_not_change_the_bonus():
    def collect_bonuses(wrap):
        venv = wrap(DummyVecEnv([lambda: make("KeyDoor", observation="pixels")]))
        env = VecControlledEffectBonus(venv, width=32, batch_size=16, learning_rate=0.01)
        return [float(step[1][0]) for step in run_random_vec_steps(env, 600)]

    channels_last = collect_bonuses(lambda venv: venv)
    assert any(channels_last)
    assert collect_bonuses(VecTransposeImage) == channels_last


@pytest.mark.parametrize("space", ACTION_SPACES[:-1])
def test_alternative_actions_have_the_mean_of_the_space(space):
    action_encoder = ActionEncoder(space)
    space.seed(0)
    sampled = action_encoder.encode([space.sample() for _ in range(2000)])
    np.testing.assert_allclose(
        action_encoder.get_alternatives().mean(0), sampled.mean(0), atol=0.07
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"observation_space": spaces.Dict(a=spaces.Text(3))}, "nothing to learn from"),
        ({"observation_space": spaces.Discrete(10**12)}, "the limit"),
        ({"observation_space": spaces.Box(0, 1, (2,) * 5)}, "unsupported shape"),
        ({"action_space": spaces.Dict(a=spaces.Discrete(2))}, "action has an unsupported space"),
        ({"action_space": spaces.Discrete(10**12)}, "the limit"),
    ],
)
@pytest.mark.parametrize("wrapper", [ControlledEffectBonus, CausalRepWrapper])
def test_unsupported_spaces_are_rejected(wrapper, keywords, message):
    with pytest.raises(ValueError, match=message):
        wrapper(Noise(**keywords))


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize("wrapper", [ControlledEffectBonus, CausalRepWrapper])
def test_non_finite_observation_is_rejected_before_training(wrapper, invalid_value):
    offset = np.zeros(4, np.float32)
    env = wrapper(TransformObservation(Walker(), lambda o: o + offset, None), FAST_SETTINGS)
    run_random_steps(env, 10)
    offset[2] = invalid_value
    with pytest.raises(ValueError, match="NaN or infinity"):
        env.step(0)
    assert env.component.learner.transitions == 10


def test_nan_action_is_rejected():
    env = make_learner_stack(Noise(action_space=spaces.Box(-1, 1, (1,))))
    env.reset()
    with pytest.raises(ValueError, match="must be finite"):
        env.step(np.array([np.nan]))


@pytest.mark.parametrize("shape", [(3,), (30, 30, 1)])
@pytest.mark.parametrize(("low", "high"), [(0, 0), (7, 7), (-1e30, 1e30), (0, 1e-30)])
@pytest.mark.filterwarnings("ignore:.*Box.*", "error::RuntimeWarning")
@pytest.mark.slow
def test_constant_huge_and_tiny_observations_stay_finite(low, high, shape):
    env = make_learner_stack(Noise(spaces.Box(low, high, shape)), train_every=2)
    for observation, reward, *_ in run_random_steps(env, 40):
        assert observation in env.observation_space
        assert np.isfinite(reward)


@pytest.mark.parametrize("shape", [(6, 6, 6), (10, 20, 10), (2, 8, 8, 8)])
def test_ambiguous_image_shape_requires_channels(shape):
    env = Noise(spaces.Box(0, 1, shape))
    with pytest.raises(ValueError, match="channels='first' or channels='last'"):
        ControlledEffectBonus(env)
    ControlledEffectBonus(env, channels="first").reset()


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("shape", [(5, 4), (5, 5), (3, 4), (5, 6, 6), (10, 6, 6), (6, 6, 2)])
def test_vec_frame_stack_is_split_along_its_own_axis(shape, order):
    venv = DummyVecEnv([lambda: Noise(spaces.Box(0, 1, shape))])
    env = VecControlledEffectBonus(VecFrameStack(venv, 5, order))
    observation, layout = env.reset(), env.component.layout
    newest = np.split(observation[0], 5, 0 if order == "first" else -1)[-1]
    np.testing.assert_array_equal(layout.write([layout.read(observation)[0][0, -1]]), newest)


@given(st.lists(leaves, min_size=1, max_size=4), st.sampled_from([1, 2]))
def test_merged_layout_reads_and_writes_like_separate_leaves(members, frame_count):
    space = spaces.Dict({f"key_{index}": member for index, member in enumerate(members * 5)})
    wrapping = Wrapping(frame_count, concatenated=True)
    separate, merged = Layout(space, wrapping), Layout(space, wrapping, merge_vectors=True)
    observations = [space.sample(), space.sample()]
    expected, actual = separate.read_each(observations), merged.read_each(observations)
    assert sum(part.kind != "image" for part in merged.parts) <= 3
    np.testing.assert_equal(merged.split_parts(actual), expected)
    np.testing.assert_equal(merged.merge_leaves(expected), actual)
    np.testing.assert_equal(
        merged.write([frames[0, -1] for frames in actual]),
        separate.write([frames[0, -1] for frames in expected]),
    )


@pytest.mark.parametrize(
    ("member", "value"),
    [
        (spaces.Box(0, 1, (2,)), [0, np.nan]),
        (spaces.Box(0, 1, (2,)), [0, 0, 0]),
        (spaces.Box(0, 1, (2,), int), [0, 0.5]),
        (spaces.Discrete(3), 3),
    ],
)
def test_merged_layout_names_the_invalid_key(member, value):
    space = spaces.Dict(dict.fromkeys("abcdef", member))
    with pytest.raises(ValueError, match=r"observation\['c'\]"):
        Layout(space, Wrapping(), merge_vectors=True).read_each([space.sample() | {"c": value}])
