"""The games' levels and rules, and their conversion to GDY, Griddly's description format."""

from dataclasses import dataclass
from typing import Any

from effectwrap.envs.grid import MOVES

Node = dict[str, Any]
HEADING_COUNT = 4  # the spider has a plane for each: up, right, down, left


@dataclass(frozen=True)
class ObjectType:
    """A type of object. Types with an `entity` are controlled by the agent."""

    name: str
    symbol: str
    sprite: str
    """A path relative to Griddly's image directory."""
    entity: str | None = None


@dataclass(frozen=True)
class Game:
    """A level and its rules. Later `types` are drawn over earlier ones."""

    types: tuple[ObjectType, ...]
    level: str
    move_rules: tuple[Node, ...]
    """Griddly's collision rules for the agent and the objects that it pushes."""
    win_conditions: tuple[Node, ...] = ()
    has_lethal_spider: bool = False
    timeout: int = 200
    """The maximum number of steps in an episode."""
    walls_destroy_boxes: bool = False

    @property
    def plane_names(self) -> list[str]:
        """The name of each plane of a symbolic observation."""
        return [self.types[0].name] * (HEADING_COUNT - 1) + [kind.name for kind in self.types]


FLOOR_SPRITE = "gvgai/oryx/backBlack.png"
BOX_COLORS = ("red", "blue")
_SPIDER = ObjectType("spider", "s", "oryx/oryx_fantasy/avatars/spider1.png")
_WALL = ObjectType("wall", "w", "gvgai/oryx/wall3_0.png")
_AGENT = ObjectType("agent", "A", "gvgai/oryx/knight1.png", "agent")
_PASSABLE = ["_empty", "spider"]
_LIGHT_COLORS = ("blue", "green")


def _build_rule(
    source: Any, target: object, commands: list[Node], target_commands: list[Node] | None = None
) -> Node:
    rule = {"Src": {"Object": source, "Commands": commands}, "Dst": {"Object": target}}
    if target_commands:
        rule["Dst"]["Commands"] = target_commands
    return rule


def _build_absence_test(*names: str) -> Node:
    return {"and": [{"eq": [f"{name}:count", 0]} for name in names]}


_ADVANCE: Node = {"mov": "_dest"}
_REMOVE: Node = {"remove": True}

_SPIDERS = Game(
    (_SPIDER, _WALL, ObjectType("gem", "g", "gvgai/oryx/diamond2.png"), _AGENT),
    """
    w w w w w w
    w A . . . w
    w . . . . w
    w . . s . w
    w . . . g w
    w w w w w w""",
    (
        _build_rule("agent", "_empty", [_ADVANCE]),
        _build_rule("agent", "gem", [{"reward": 1}, _ADVANCE], [_REMOVE]),
        _build_rule("agent", "spider", [{"reward": -1}, _REMOVE]),
    ),
    win_conditions=(_build_absence_test("gem"),),
    has_lethal_spider=True,
    timeout=100,
)

_CLUSTERS_LEVEL = """
    w w w w w w w w w w w w w
    w . . . . . . . . . . . w
    w . R . . r . . . b . . w
    w . . . . . . . . . . . w
    w . . r . . . . b . x . w
    w . . . . . A . . . . . w
    w . x . b . . . r . . . w
    w . . . . . . . . . B . w
    w . s . . . . . . . . . w
    w w w w w w w w w w w w w"""


def _build_clusters(*, walls_destroy_boxes: bool) -> Game:
    boxes = [f"{color}_box" for color in BOX_COLORS]
    types, rules = [], []
    for color, box in zip(BOX_COLORS, boxes, strict=True):
        letter, block = color[0], f"{color}_block"
        types += [
            ObjectType(box, letter, f"gvgai/newset/block{letter.upper()}.png", "box"),
            ObjectType(block, letter.upper(), f"gvgai/newset/block{letter.upper()}2.png", "box"),
        ]
        rules.append(_build_rule(box, block, [{"reward": 1}, {"change_to": block}]))
    rules += [
        _build_rule(["agent", *boxes], _PASSABLE, [_ADVANCE]),
        _build_rule("agent", boxes, [_ADVANCE], [{"cascade": "_dest"}]),
        _build_rule("agent", "spikes", [{"reward": -1}, _REMOVE]),
    ]
    if walls_destroy_boxes:
        rules.append(_build_rule(boxes, "wall", [_REMOVE]))
    spikes = ObjectType("spikes", "x", "gvgai/oryx/spike2.png")
    all_types = (_SPIDER, _WALL, spikes, *types, _AGENT)
    win = _build_absence_test(*boxes)
    return Game(
        all_types, _CLUSTERS_LEVEL, tuple(rules), (win,), walls_destroy_boxes=walls_destroy_boxes
    )


def _build_lights() -> Game:
    types, rules = [], [_build_rule("agent", _PASSABLE, [_ADVANCE])]
    for color, (button, pressed, unlit, lit), potion, orb in zip(
        _LIGHT_COLORS, (list("bBuU"), list("gGvV")), (1, 4), (1, 2), strict=True
    ):
        types += [
            ObjectType(f"{color}_button", button, f"gvgai/newset/block{pressed}.png", "button"),
            ObjectType(f"{color}_pressed", pressed, f"gvgai/newset/block{pressed}2.png", "button"),
            ObjectType(f"{color}_unlit", unlit, f"gvgai/oryx/potion{potion}.png", "light"),
            ObjectType(f"{color}_lit", lit, f"gvgai/oryx/orb{orb}.png", "light"),
        ]
        commands: list[Node] = [{"reward": 1}, {"incr": f"{color}_on"}]
        press = [{"change_to": f"{color}_pressed"}]
        rules.append(_build_rule("agent", f"{color}_button", commands, press))
    level = """
    w w w w w w w w w w w
    w . . . . . . . w u w
    w . b . . . . . w . w
    w . . . . . . . w . w
    w . . A . . s . w . w
    w . . . . . . . w . w
    w . . . g . . . w v w
    w w w w w w w w w w w"""
    win = _build_absence_test(*(f"{color}_unlit" for color in _LIGHT_COLORS))
    return Game((_SPIDER, _WALL, *types, _AGENT), level, tuple(rules), (win,), timeout=100)


GAMES = {
    "Spiders": _SPIDERS,
    "Clusters": _build_clusters(walls_destroy_boxes=False),
    "SparseClusters": _build_clusters(walls_destroy_boxes=True),
    "Lights": _build_lights(),
    "Empty": Game(
        (_SPIDER, _WALL, _AGENT),
        _CLUSTERS_LEVEL.translate(str.maketrans("rbRBx", ".....")),
        (_build_rule("agent", _PASSABLE, [_ADVANCE]),),
    ),
}


def build_gdy(game: Game, *, has_spider: bool) -> Node:
    """Return the GDY description of `game`."""
    level = game.level if has_spider else game.level.replace(_SPIDER.symbol, ".")
    # A harmless spider has a separate Z layer, so that other objects can enter its cell.
    objects: dict[str, Node] = {
        kind.name: {"Name": kind.name, "MapCharacter": kind.symbol, "Z": 2} for kind in game.types
    }
    objects["spider"]["Z"] = 2 if game.has_lethal_spider else 1
    objects["spider"]["InitialActions"] = [_schedule_action("wander")]
    # GDY vectors are (x, y), and action 0 is Griddly's no-op.
    inputs = {i: {"VectorToDest": move[::-1].tolist()} for i, move in enumerate(MOVES) if i}
    actions = [
        {"Name": "move", "InputMapping": {"Inputs": inputs}, "Behaviours": list(game.move_rules)},
        _build_wander_action(game),
    ]
    if light_colors := [color for color in _LIGHT_COLORS if f"{color}_unlit" in objects]:
        actions.append(_build_watch_action(light_colors))
        for color in light_colors:
            objects[f"{color}_unlit"]["InitialActions"] = [_schedule_action("watch")]
    return {
        "Version": "0.1",
        "Environment": {
            "Name": "effectwrap",
            "Player": {"AvatarObject": "agent"},
            "Observers": {"Vector": {"IncludeRotation": True}},
            "Variables": [{"Name": f"{color}_on", "InitialValue": 0} for color in light_colors],
            "Termination": {"Lose": [_build_absence_test("agent")], "Win": [*game.win_conditions]},
            "Levels": ["".join(f"{row.strip()}\n" for row in level.strip().splitlines())],
        },
        "Objects": list(objects.values()),
        "Actions": actions,
    }


def _schedule_action(action: str) -> Node:
    return {"Action": action, "Delay": 1, "Randomize": True}


def _build_wander_action(game: Game) -> Node:
    """Return the action by which the spider turns left, advances or turns right in each step."""
    repeat = {"exec": _schedule_action("wander")}
    inputs = {
        1: {"OrientationVector": [-1, 0]},
        2: {"OrientationVector": [0, -1], "VectorToDest": [0, -1]},
        3: {"OrientationVector": [1, 0]},
    }
    obstacles = [kind.name for kind in game.types if kind not in (_SPIDER, _AGENT)]
    agent_commands = [{"reward": -1}, _REMOVE] if game.has_lethal_spider else None
    rules = [
        _build_rule("spider", "spider", [{"rot": "_dir"}, repeat]),
        _build_rule("spider", "_empty", [_ADVANCE, repeat]),
        _build_rule("spider", "agent", [repeat, _ADVANCE], agent_commands),
        _build_rule("spider", obstacles, [repeat]),
    ]
    mapping = {"Inputs": inputs, "Relative": True, "Internal": True}
    return {"Name": "wander", "InputMapping": mapping, "Behaviours": rules}


def _build_watch_action(colors: list[str]) -> Node:
    """Return the action by which each unlit light polls its button after every step."""
    rules = []
    for color in colors:
        check = {
            "Conditions": {"eq": [f"{color}_on", 1]},
            "OnTrue": [{"change_to": f"{color}_lit"}],
            "OnFalse": [{"exec": _schedule_action("watch")}],
        }
        rules.append(_build_rule(f"{color}_unlit", f"{color}_unlit", [{"if": check}]))
    mapping = {"Inputs": {1: {"VectorToDest": [0, 0]}}, "Internal": True}
    return {"Name": "watch", "InputMapping": mapping, "Behaviours": rules}
