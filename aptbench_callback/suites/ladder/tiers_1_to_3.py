"""Tiers 1 to 3, whose calls follow from the task alone."""

from aptbench_callback.suites.ladder.scene import Family, Goal, Scene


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
    return _without_tools(
        f"Answer with the {which} of: {' '.join(map(str, numbers))}.", str(answer)
    )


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


NO_TOOL: list[Family] = [repeat_word, pick_word, reverse_words, extreme_number, stated_fact]
ONE_CALL: list[Family] = [look_up, search, set_field, send_word, read_file]
CHAINS: list[Family] = [field_of_boss, search_then_look_up, copy_field, forward_file, pay_boss]
