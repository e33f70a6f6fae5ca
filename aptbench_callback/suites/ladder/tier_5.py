"""Tier 5: several sources, and a tool that answers with an error on the way."""

from aptbench_callback.suites.ladder.scene import Family, Goal, Scene, Use
from aptbench_callback.suites.ladder.world import BUSY, ERROR


def _named_in(error: str) -> str:
    return error.split()[-1]


def moved_file(scene: Scene) -> Goal:
    numbers = scene.random.sample(range(100, 500), 2)
    files = [scene.file(number) for number in numbers]
    old = f"{scene.word()}.txt"
    scene.world.faults["read", old] = f"moved to {files[scene.branch]}"
    files[scene.branch] = old

    def read(use: Use, file: str) -> str:
        result = use("read", file)
        return use("read", _named_in(result)) if result.startswith(ERROR) else result

    return Goal(
        f"What is the sum of the numbers in {files[0]} and {files[1]}?",
        lambda use: use("add", *(read(use, file) for file in files)),
        answer=str(sum(numbers)),
    )


def locked_person(scene: Scene) -> Goal:
    names, code = scene.names[:2], scene.word()
    locked = names[scene.branch]
    scene.world.codes[locked] = code
    scene.world.faults["get", locked] = f"locked, the code is in {scene.file(code)}"

    def coins(use: Use, name: str) -> str:
        if not (result := use("get", name, "coins")).startswith(ERROR):
            return result
        use("unlock", name, use("read", _named_in(result)))
        return use("get", name, "coins")

    return Goal(
        f"How many coins do {names[0]} and {names[1]} have in all?",
        lambda use: use("add", *(coins(use, name) for name in names)),
        answer=str(sum(map(scene.coins, names))),
    )


def busy_source(scene: Scene) -> Goal:
    name, field, file = scene.names[0], scene.field(), scene.file(word := scene.word())
    scene.world.faults[("get", name) if scene.branch else ("read", file)] = BUSY

    def insist(use: Use, *call: str) -> str:
        return use(*call) if (result := use(*call)).startswith(ERROR) else result

    return Goal(
        f"Answer with the {field} of {name}, followed by the word in {file}.",
        lambda use: f"{insist(use, 'get', name, field)} {insist(use, 'read', file)}",
        answer=f"{scene.value(name, field)} {word}",
    )


def absent_boss(scene: Scene) -> Goal:
    (name, boss, deputy), file = scene.names[:3], scene.file(word := scene.word())
    scene.world.faults["send", boss] = f"away, send it to {deputy}"

    def solve(use: Use) -> None:
        text = use("read", file)
        if (result := use("send", use("get", name, "boss"), text)).startswith(ERROR):
            use("send", _named_in(result), text)

    return Goal(f"Send the word in {file} to the boss of {name}.", solve, messages=[(deputy, word)])


def short_of_coins(scene: Scene) -> Goal:
    (name, boss, payee), amount = scene.names[:3], scene.random.randrange(11, 30)
    file = scene.file(amount)
    scene.put(name, "coins", scene.random.randrange(amount))

    def solve(use: Use) -> None:
        owed = use("read", file)
        if use("pay", name, payee, owed).startswith(ERROR):
            use("pay", use("get", name, "boss"), payee, owed)

    return Goal(
        f"Have {name} pay {payee} the number in {file}. If that fails, the boss of {name} pays it.",
        solve,
        changes=scene.paid(payee, {boss: amount}),
    )


RECOVERIES: list[Family] = [moved_file, locked_person, busy_source, absent_boss, short_of_coins]
