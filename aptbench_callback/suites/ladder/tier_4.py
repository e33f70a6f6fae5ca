"""Tier 4: a result decides which call comes next."""

from aptbench_callback.suites.ladder.scene import Family, Goal, Scene, Use
from aptbench_callback.suites.ladder.world import NOBODY


def over_threshold(scene: Scene) -> Goal:
    name, (rich, poor), gap = scene.names[0], scene.words(2), scene.random.randrange(3, 10)
    bar = scene.coins(name) + (-gap if scene.branch else gap)
    return Goal(
        f"If {name} has over {bar} coins, change their team to {rich}. If not, to {poor}.",
        lambda use: use(
            "set", name, "team", rich if int(use("get", name, "coins")) > bar else poor
        ),
        changes={(name, "team"): rich if scene.branch else poor},
    )


def matching_city(scene: Scene) -> Goal:
    name = scene.names[0]
    city = scene.value(name, "city") if scene.branch else scene.word()
    scene.world.rules_out["city", city] = [(name, "city")]
    return Goal(
        f"If the city of {name} is {city}, answer with their team. If not, with their desk.",
        lambda use: use("get", name, "team" if use("get", name, "city") == city else "desk"),
        answer=scene.value(name, "team" if scene.branch else "desk"),
    )


def yes_or_no(scene: Scene) -> Goal:
    (name, other), word = scene.names[:2], scene.word()
    file, amount = scene.file("yes" if scene.branch else "no"), scene.random.randrange(2, 30)

    def solve(use: Use) -> None:
        if use("read", file) == "yes":
            use("pay", name, other, amount)
        else:
            use("send", other, word)

    return Goal(
        f"If {file} says yes, have {name} pay {amount} coins to {other}. "
        f"If not, send {word} to {other}.",
        solve,
        changes=scene.paid(other, {name: amount}) if scene.branch else {},
        messages=[] if scene.branch else [(other, word)],
    )


def anyone_there(scene: Scene) -> Goal:
    (name, fallback), word = scene.names[:2], scene.word()
    city = scene.value(name, "city") if scene.branch else scene.word()

    def solve(use: Use) -> None:
        found = use("find", "city", city)
        use("send", fallback if found == NOBODY else found, word)

    return Goal(
        f"If anyone's city is {city}, send {word} to them. If not, to {fallback}.",
        solve,
        messages=[(name if scene.branch else fallback, word)],
    )


def richer_of_two(scene: Scene) -> Goal:
    names, field = sorted(scene.names[:2], key=scene.coins, reverse=scene.branch), scene.field()
    return Goal(
        f"Of {names[0]} and {names[1]}, what is the {field} of the one with more coins?",
        lambda use: use("get", max(names, key=lambda name: int(use("get", name, "coins"))), field),
        answer=scene.value(names[0 if scene.branch else 1], field),
    )


BRANCHES: list[Family] = [over_threshold, matching_city, yes_or_no, anyone_there, richer_of_two]
