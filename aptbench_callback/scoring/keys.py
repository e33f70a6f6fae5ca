"""How scores are named."""

BPB = "_bpb"
UNREADABLE = "unreadable"


def is_headline(key: str) -> bool:
    """An ability, a domain, `overall` or the control text. Task names hold a slash."""
    return "/" not in key and key != UNREADABLE
