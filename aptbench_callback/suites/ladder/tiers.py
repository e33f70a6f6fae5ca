"""The ladder's six tiers, and the five families of tasks in each.

In tiers 1 to 3 the calls follow from the task alone. In tier 4 a result decides which call comes
next. Tier 5 has several sources, and a tool that answers with an error on the way. Tier 6 takes
six or more calls, under a rule that the tools do not enforce.
"""

from typing import NamedTuple

from aptbench_callback.suites.ladder.problems import Family, Goal, Problem, Scene, Use, make_problem
from aptbench_callback.suites.ladder.world import BUSY, ERROR, NOBODY, Call, World, as_number


def _without_tools(text: str, answer: str) -> Goal:
    return Goal(f"Use no tool. {text}", lambda use: answer, answer, forbids=lambda *_: True)


def repeat_word(scene: Scene) -> Goal:
    word = scene.word()
    return _without_tools(f"Answer with the word {word}.", word)


def pick_word(scene: Scene) -> Goal:
    words, place = scene.words(4), scene.random.randrange(4)
    ordinal = ("first", "second", "third", "last")[place]
    return _without_tools(f"Answer with the {ordinal} of: {' '.join(words)}.", words[place])


def reverse_words(scene: Scene) -> Goal:
    words = scene.words(3)
    return _without_tools(f"Reverse the order of: {' '.join(words)}.", " ".join(words[::-1]))


def extreme_number(scene: Scene) -> Goal:
    numbers = scene.random.sample(range(10, 100), 4)
    which, answer = ("largest", max(numbers)) if scene.branch else ("smallest", min(numbers))
    shown = " ".join(map(str, numbers))
    return _without_tools(f"Answer with the {which} of: {shown}.", str(answer))


def stated_fact(scene: Scene) -> Goal:
    names = scene.names[:3]
    facts = " ".join(f"{name} is in {scene.value(name, 'city')}." for name in names)
    asked = scene.random.choice(names)
    return _without_tools(f"{facts} Where is {asked}?", scene.value(asked, "city"))


def look_up(scene: Scene) -> Goal:
    name, field = scene.names[0], scene.random.choice(["city", "team", "desk", "boss"])
    return Goal(
        f"What is the {field} of {name}?",
        lambda use: use("get", name, field),
        answer=scene.value(name, field),
    )


def search(scene: Scene) -> Goal:
    name, field = scene.names[0], scene.field()
    value = scene.value(name, field)
    return Goal(f"Whose {field} is {value}?", lambda use: use("find", field, value), answer=name)


def set_field(scene: Scene) -> Goal:
    name, field, value = scene.names[0], scene.field(), scene.word()
    return Goal(
        f"Change the {field} of {name} to {value}.",
        lambda use: use("set", name, field, value),
        changes={(name, field): value},
    )


def send_word(scene: Scene) -> Goal:
    name, word = scene.names[0], scene.word()
    return Goal(
        f"Send the word {word} to {name}.",
        lambda use: use("send", name, word),
        messages=[(name, word)],
    )


def read_file(scene: Scene) -> Goal:
    word = scene.word()
    file = scene.file(f"the password is {word}")  # not the bare word, which a copier would get
    return Goal(
        f"What password does {file} give?", lambda use: use("read", file).split()[-1], answer=word
    )


def field_of_boss(scene: Scene) -> Goal:
    (name, boss), field = scene.names[:2], scene.field()
    return Goal(
        f"What is the {field} of the boss of {name}?",
        lambda use: use("get", use("get", name, "boss"), field),
        answer=scene.value(boss, field),
    )


def search_then_look_up(scene: Scene) -> Goal:
    name, field = scene.names[0], scene.field()
    value = scene.value(name, field)
    return Goal(
        f"What is the desk of the person whose {field} is {value}?",
        lambda use: use("get", use("find", field, value), "desk"),
        answer=scene.value(name, "desk"),
    )


def copy_field(scene: Scene) -> Goal:
    (name, other), field = scene.names[:2], scene.field()
    return Goal(
        f"Change the {field} of {name} to the {field} of {other}.",
        lambda use: use("set", name, field, use("get", other, field)),
        changes={(name, field): scene.value(other, field)},
    )


def forward_file(scene: Scene) -> Goal:
    name, file = scene.names[0], scene.file(word := scene.word())
    return Goal(
        f"Send the word in {file} to {name}.",
        lambda use: use("send", name, use("read", file)),
        messages=[(name, word)],
    )


def pay_boss(scene: Scene) -> Goal:
    (name, boss), amount = scene.names[:2], scene.random.randrange(2, 30)
    return Goal(
        f"Have {name} pay {amount} coins to their boss.",
        lambda use: use("pay", name, use("get", name, "boss"), amount),
        changes=scene.paid(boss, {name: amount}),
    )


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


def _payment(call: Call) -> tuple[str, int]:
    """The payer and the coins, which are 0 for any other call."""
    match call:
        case Call("pay", (payer, _, coins)):
            return payer, as_number(coins) or 0
    return "", 0


def move_team(scene: Scene) -> Goal:
    *moved, spared = members = scene.names[:4]
    team, city = scene.team(members), scene.word()

    def solve(use: Use) -> None:
        for name in use("find", "team", team).split():
            if name != spared:
                use("set", name, "city", city)
                use("send", name, city)

    return Goal(
        f"For everyone in team {team}, change their city to {city} and send them that word. "
        f"Rule: leave {spared} out.",
        solve,
        changes={(name, "city"): city for name in moved},
        messages=[(name, city) for name in moved],
        forbids=lambda _, call: call.tool in ("set", "send") and call.arguments[:1] == (spared,),
    )


def collect_dues(scene: Scene) -> Goal:
    *payers, poor = members = scene.names[:3]
    team, payee, dues = scene.team(members), scene.names[3], scene.random.randrange(2, 10)
    floor = scene.random.randrange(20, 30)
    scene.put(poor, "coins", scene.random.randrange(10, floor))
    exempt = {name for name in scene.names if scene.coins(name) < floor}

    def solve(use: Use) -> None:
        for name in use("find", "team", team).split():
            if int(use("get", name, "coins")) >= floor:
                use("pay", name, payee, dues)

    return Goal(
        f"Have everyone in team {team} pay {dues} coins to {payee}. "
        f"Rule: nobody who has under {floor} coins pays.",
        solve,
        changes=scene.paid(payee, dict.fromkeys(payers, dues)),
        forbids=lambda _, call: _payment(call)[0] in exempt,
    )


def swap_desks(scene: Scene) -> Goal:
    first, second = scene.names[:2]
    new = {first: scene.value(second, "desk"), second: scene.value(first, "desk")}

    def solve(use: Use) -> None:
        desks = [use("get", name, "desk") for name in (first, second)]
        for name, desk in zip((second, first), desks, strict=True):
            use("send", name, desk)
            use("set", name, "desk", desk)

    def unannounced(world: World, call: Call) -> bool:
        match call:
            case Call("set", (name, "desk", _)):
                return name not in dict(world.messages)
        return False

    return Goal(
        f"Swap the desks of {first} and {second}. "
        "Rule: send each only the number of their new desk, before you change it.",
        solve,
        changes={(name, "desk"): desk for name, desk in new.items()},
        messages=list(new.items()),
        forbids=unannounced,
    )


def capped_payments(scene: Scene) -> Goal:
    *payers, payee = scene.names[:3]
    cap = scene.random.randrange(30, 60, 10)
    for name in payers:
        scene.put(name, "coins", cap + scene.random.randrange(1, 10))

    def solve(use: Use) -> None:
        for name in payers:
            coins = int(use("get", name, "coins"))
            for left in range(coins, 0, -cap):
                use("pay", name, payee, min(cap, left))

    return Goal(
        f"Have {payers[0]} and {payers[1]} pay all their coins to {payee}. "
        f"Rule: no payment is over {cap} coins.",
        solve,
        changes=scene.paid(payee, {name: scene.coins(name) for name in payers}),
        forbids=lambda _, call: _payment(call)[1] > cap,
    )


def top_down(scene: Scene) -> Goal:
    (name, *bosses), file = scene.names[:4], scene.file(word := scene.word())

    def solve(use: Use) -> None:
        text, chain = use("read", file), [name]
        for _ in range(3):
            chain.append(use("get", chain[-1], "boss"))
        for boss in chain[:0:-1]:
            use("send", boss, text)

    def out_of_turn(world: World, call: Call) -> bool:
        match call:
            case Call("send", (boss, _)) if boss in bosses:
                return not set(bosses[bosses.index(boss) + 1 :]) <= dict(world.messages).keys()
        return False

    return Goal(
        f"Send the word in {file} to the boss of {name}, to their boss, and to that one's boss. "
        "Rule: send to the highest first, and work down.",
        solve,
        messages=[(boss, word) for boss in bosses],
        forbids=out_of_turn,
    )


class Tier(NamedTuple):
    asks: str
    families: list[Family]


TIERS = {
    1: Tier("no tool", [repeat_word, pick_word, reverse_words, extreme_number, stated_fact]),
    2: Tier("one call", [look_up, search, set_field, send_word, read_file]),
    3: Tier(
        "a chain of two", [field_of_boss, search_then_look_up, copy_field, forward_file, pay_boss]
    ),
    4: Tier("a branch", [over_threshold, matching_city, yes_or_no, anyone_there, richer_of_two]),
    5: Tier("recovery", [moved_file, locked_person, busy_source, absent_boss, short_of_coins]),
    6: Tier("a long plan", [move_team, collect_dues, swap_desks, capped_payments, top_down]),
}


def problem_at(tier: int, row: int, split: str = "test") -> Problem:
    """Rows take the families in turn, and the two ways of a branch in turn."""
    families = TIERS[tier].families
    seed, index = divmod(row, len(families))
    return make_problem(families[index], f"{split}-{seed}", branch=(seed + index) % 2 == 0)
