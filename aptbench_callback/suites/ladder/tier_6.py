"""Tier 6: six or more calls, under a rule that the tools do not enforce."""

from aptbench_callback.suites.ladder.calls import Call
from aptbench_callback.suites.ladder.scene import Family, Goal, Scene, Use
from aptbench_callback.suites.ladder.world import World, as_number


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


PLANS: list[Family] = [move_team, collect_dues, swap_desks, capped_payments, top_down]
