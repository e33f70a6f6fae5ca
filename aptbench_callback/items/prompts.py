from aptbench_callback.items.tasks import PLACEHOLDER, Item, Template


def render(template: Template, item: Item, shots: int) -> str:
    """The first `shots` shots, then the query."""
    return "".join(template.shots[:shots]) + _fill(template.query, item)


def render_without_options(template: Template, item: Item) -> str:
    """The query alone, ending where an option's text can follow in place of its letter."""
    lines = [line for line in template.query.split("\n") if "$CHOICES$" not in line]
    return _fill("\n".join(lines).removesuffix("(").rstrip(" "), item)


def _fill(text: str, item: Item) -> str:
    # One pass, so that item text that looks like a placeholder stays as it is.
    return PLACEHOLDER.sub(lambda found: item.values[found[1]], text)
