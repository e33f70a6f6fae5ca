"""How scores are named."""

BPB = "_bpb"
UNREADABLE = "unreadable"

LADDER = "ladder"
RELIABLE_TIER = "ladder_tier"
TIER_PREFIX = "ladder/tier"  # and the tier's number
FAILURE_PREFIX = "ladder/failed:"  # and the reason


def is_headline(key: str) -> bool:
    """An ability, a domain, `overall`, the ladder or the control text. Task names hold a slash."""
    return "/" not in key and key != UNREADABLE


def better_sign(key: str) -> int:
    """1 where more is better, and -1 where less is."""
    return -1 if key.endswith((BPB, UNREADABLE)) or key.startswith(FAILURE_PREFIX) else 1


def tier_key(tier: int) -> str:
    return f"{TIER_PREFIX}{tier}"


def is_ladder(key: str) -> bool:
    return key in (LADDER, LADDER + BPB, RELIABLE_TIER) or key.startswith(
        (TIER_PREFIX, FAILURE_PREFIX)
    )
