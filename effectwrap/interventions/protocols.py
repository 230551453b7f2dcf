"""Sets of interventions under which a policy is tested."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass

from effectwrap.interventions.stages import Stage, Steps
from effectwrap.interventions.variables import Variable, validate_name

Names = Sequence[str | Variable] | Variable | str


@dataclass(frozen=True)
class Protocol:
    """Samples `variables` from `space` in each episode: by default once, at its start.

    Examples:
        >>> Protocol("heavy", "block_mass", "B").stage(0).variables
        ('block_mass',)
    """

    name: str
    variables: Names = ()
    space: str = "A"
    _: KW_ONLY
    odd_episodes: Names | None = None
    """Other variables for every second episode."""
    step: Steps = 0
    repeat: Steps | None = None
    duration: Steps | None = None
    """`step`, `repeat` and `duration` are as in `Stage`."""

    def __post_init__(self) -> None:
        validate_name("A Protocol's name", self.name)
        if self.variables is None:  # an empty YAML value, which `Stage` would read as "all"
            raise ValueError("variables must be names or Variables, not None. For none, write [].")
        self.stage(0), self.stage(1)  # validates the fields

    def stage(self, episode: int) -> Stage:
        """Return the stage for the episode with this index."""
        is_odd = episode % 2 and self.odd_episodes is not None
        variables = self.odd_episodes if is_odd else self.variables
        return Stage(
            variables, self.space, step=self.step, repeat=self.repeat, duration=self.duration
        )


def thesis_protocols(names: Collection[str]) -> list[Protocol]:
    """Return the protocols of the thesis's Table 5.2 whose variables are all in `names`."""
    mass, positions = ["block_mass"], ["block_position", "goal_position"]
    table = [
        ("A", []),
        ("A", mass),
        ("B", mass),
        ("A", ["block_size"]),
        ("A", ["block_position"]),
        ("A", ["goal_position"]),
        ("B", positions),
        ("A", positions + mass),
        ("B", positions + mass),
        ("B", [*positions, *mass, "floor_friction"]),
    ]
    protocols = [
        Protocol(f"P{index}", variables, space)
        for index, (space, variables) in enumerate(table)
        if set(variables) <= set(names)
    ]
    # CausalWorld's "all" excludes these three, and samples positions or sizes but never both.
    all_names = [name for name in names if name not in ("gravity", "joint_positions", "goal_size")]
    with_positions = [name for name in all_names if name != "block_size"]
    with_sizes = [name for name in all_names if name not in positions]
    return [
        *protocols,
        Protocol("P10", with_positions, "A", odd_episodes=with_sizes),
        Protocol("P11", with_positions, "B", odd_episodes=with_sizes),
    ]


def build_default_protocols(variables: Sequence[Variable]) -> list[Protocol]:
    """Return "none", and then each variable alone and all together, in spaces A and B."""
    protocols = [Protocol("none")]
    for space in "AB":
        names = [variable.name for variable in variables if space == "A" or variable.b is not None]
        protocols += [Protocol(f"{name} {space}", [name], space) for name in names]
        protocols += [Protocol(f"all {space}", names, space)] * (len(names) > 1)
    return protocols
