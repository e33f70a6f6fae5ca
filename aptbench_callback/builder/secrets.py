"""Takes keys and tokens out of a run before anything else sees it."""

from importlib import import_module
from pathlib import Path
from typing import Any

from aptbench_callback.base.errors import UsageError

REDACTED = "[REDACTED]"
_DISTINCTIVE = 10  # bytes


def import_extra(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"aptbench build needs {module} for {purpose}. Install it with "
            "`pip install 'aptbench-callback[build]'`, or `pip install '.[build]'` in a checkout."
        ) from error


class SecretFinder:
    """Only Kingfisher's scanner is used, which is offline. Its validators are never called."""

    def __init__(self) -> None:
        kingfisher = import_extra("kingfisher_sdk", "its secret scanner")
        rules = kingfisher.Rules([Path(__file__).with_suffix(".yaml")], confidence="low")
        self._scanner = kingfisher.Scanner(rules)
        self.found = 0

    def redact(self, texts: list[str]) -> list[str]:
        """What is recognised in one of the texts is removed from all of them."""
        whole = "\n".join(texts).replace("\0", " ").encode()  # NULs would make it look like UTF-16
        # In a call's arguments, line ends and quotes are escaped.
        unescaped = whole.replace(b"\\n", b"\n").replace(b"\\t", b"\t").replace(b'\\"', b'"')
        changes = self._changes(whole) | (self._changes(unescaped) if unescaped != whole else {})
        self.found += len(changes)
        for secret in sorted(changes, key=lambda secret: (-len(secret), secret)):
            texts = [text.replace(secret, changes[secret]) for text in texts]
        return texts

    def _changes(self, content: bytes) -> dict[str, str]:
        changes = {}
        for finding in self._scanner.scan(content):
            if not finding.visible:  # such as the user name beside a password
                continue
            start, end = finding.location["start_offset"], finding.location["end_offset"]
            secret = content[start:end].decode(errors="ignore")
            if not finding.is_base64_encoded:
                secret = finding.secret
            if len(secret) < _DISTINCTIVE:  # a password such as `admin` is a word elsewhere
                before = content[max(0, start - 1) : start].decode(errors="ignore").strip()
                after = content[end : end + 1].decode(errors="ignore").strip()
                changes[before + secret + after] = before + REDACTED + after
                continue
            changes[secret] = REDACTED
            # A private key may be printed again in part, or with line numbers.
            changes |= {line: REDACTED for line in secret.split() if len(line) >= 40}
        return changes
