"""Quantile functions, and the proposal interface that an adaptive curriculum uses."""

import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from effectwrap import InterventionCurriculum, Stage, Variable, make
from effectwrap.interventions.joint import InfeasibleIntervention


@given(
    st.lists(st.tuples(st.integers(-5, 5), st.integers(0, 5), st.floats(0, 1)), min_size=1),
    st.booleans(),
)
def test_quantile_stays_in_range_and_cdf_inverts_it(rows, whole):
    low, width, u = np.squeeze(np.transpose(rows))
    variable = Variable("x", (low, low + width), whole=whole)
    value = variable.quantile("A", u)
    assert np.all((low <= value) & (value <= low + width))
    assert np.asarray(value).dtype.kind == ("i" if whole else "f")
    np.testing.assert_allclose(variable.quantile("A", variable.cdf("A", value)), value, atol=1e-9)


def test_integer_values_have_equal_probability():
    gear = Variable("gear", (-1, 2), whole=True)
    values = [gear.quantile("A", u) for u in (0, 0.24, 0.26, 0.49, 0.51, 0.74, 0.76, 1)]
    assert values == [-1, -1, 0, 0, 1, 1, 2, 2]
    assert gear.cdf("A", 0) == 0.375


def test_proposal_applies_only_to_space_a_at_reset():
    stages = [Stage(["m", "l"]), Stage("l", "B"), Stage("g", step=1)]
    env = InterventionCurriculum(make("Pendulum-v1"), stages)
    adaptable = pickle.loads(pickle.dumps(env.component.get_adaptable_variables()))
    assert {name: round(float(u), 6) for name, (_, u) in adaptable.items()} == {"m": 0.5, "l": 0.5}
    env.component.proposal = lambda rng: {"m": np.array(1.0), "l": np.array(0.0)}
    values = env.reset(seed=0)[1]["intervention"]
    assert values["m"] == 1.3
    assert values["l"] >= 1.3
    env.step(np.zeros(1))
    env.reset()
    assert env.component.episode_quantiles == {"m": 1}


def test_infeasible_proposal_falls_back_to_the_declared_distribution():
    def apply(env, value):
        if value < 0.5:
            raise InfeasibleIntervention("too low")

    env = InterventionCurriculum(
        make("Pendulum-v1"), variables=Variable("x", (0, 1), apply=apply, when="after")
    )
    env.component.proposal = lambda rng: {"x": np.array(0.1)}
    value = env.reset(seed=0)[1]["intervention"]["x"]
    env.step(np.zeros(1))
    assert env.component.episode_quantiles == {"x": value}
    assert value >= 0.5
