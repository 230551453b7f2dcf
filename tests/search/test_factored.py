"""`cells="factored"`, which distinguishes every state of a symbolic world."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from effectwrap import PathCurriculum, StateArchive, make, search_states
from effectwrap.search.cells import UNRECOVERABLE, Cell
from effectwrap.search.factored import FactoredTable
from tests.search.helpers import Ledge, replay_path

search = partial(search_states, cells="factored", progress=False)
make_clusters = partial(make, "SparseClusters", observation="symbolic")


def build_table(states, outcomes=()):
    """Each of a state's values is a factor."""
    root = np.float32(states[0])
    first = Cell(None, root, b"", np.zeros(0), 0, 0, 0)
    table = FactoredTable(np.arange(len(root) + 1), np.ones((2, len(root))), [first])
    for state in states[1:]:
        key, features = table.identify_state(None, np.float32(state))
        table.store(table.find(key, features, 1)[0], Cell(key, features, b"", np.zeros(0), 0, 0, 0))
    for cell, outcome in zip(table.cells, outcomes, strict=False):
        cell.outcome = outcome
    return table


def count_distinct_states(archive):
    env, states = make_clusters(), set()
    for cell in archive.search.table.cells:
        steps = [env.reset(seed=0), *map(env.step, cell.actions)]
        states.add(steps[-1][0].tobytes())
    return len(states)


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 2)), min_size=1, max_size=30))
def test_each_distinct_state_is_one_cell(states):
    assert len(build_table(states).cells) == len(set(states))


def test_rare_value_of_a_slow_factor_is_sampled_most():
    table = build_table([*((x, y, 0) for x in range(20) for y in range(20)), (0, 0, 1)])
    rng = np.random.default_rng(0)
    assert np.mean([table.sample(rng) is table.cells[-1] for _ in range(200)]) > 0.4


def test_unrecoverable_cell_is_never_sampled():
    table = build_table([(0,), (1,), (2,)], [UNRECOVERABLE] * 2)
    rng = np.random.default_rng(0)
    assert all(table.sample(rng) is table.cells[2] for _ in range(30))


def test_noise_makes_no_cells():
    archive = search(Ledge(), 2000)
    assert len(archive) <= 13 * 5
    assert sum(replay_path(Ledge(), archive)) == 5


def test_progress_stops_once_an_object_is_misplaced():
    make_clusters = partial(make, "Clusters", observation="symbolic")
    archive = search(make_clusters, 2000)
    path, env = archive.best_paths[0], PathCurriculum(make_clusters(), archive)

    def follow_path(has_extra_box):
        env.reset(seed=0)
        env.unwrapped.planes[env.unwrapped.plane_names.index("red_box"), 8, 1] = has_extra_box
        return [env.step(action)[-1]["waypoint"] for action in path.actions[:-1]]

    assert follow_path(False)[-1] == len(path.waypoint_steps) - 2 > 3
    assert follow_path(True)[-1] == 0


def test_loaded_archive_resumes_like_the_original(tmp_path):
    archive = search(make_clusters, 1500, save_path=tmp_path / "archive")
    resumed, reloaded = (
        search(make_clusters, 500, resume=each)
        for each in (archive, StateArchive.load(tmp_path / "archive"))
    )
    np.testing.assert_array_equal(reloaded.history, resumed.history)
    assert len(archive) < len(reloaded) == count_distinct_states(reloaded)


@pytest.mark.slow
def test_jobs_merge_their_cells_within_the_memory_cap():
    archive = search(make_clusters, 6500, jobs=2, max_bytes="2 MiB")
    assert 2**20 < sum(cell.count_bytes() for cell in archive.search.table.cells) <= 2**21
    assert len(archive) == count_distinct_states(archive)
