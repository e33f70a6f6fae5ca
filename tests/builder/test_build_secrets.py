import json
import sys
from random import Random
from string import ascii_letters, digits

import pytest
from support import aptbench
from trajectories import Turn, build, coding_run, contents, save

from aptbench_callback.builder.secrets import SecretFinder


@pytest.fixture(scope="module")
def redact():
    finder = SecretFinder()
    return lambda text: finder.redact([text])[0]


def test_keys_are_redacted_wherever_they_stand(tmp_path):
    def random(length, rng=Random(0)):  # noqa: B008
        return "".join(rng.choices(ascii_letters + digits * 2, k=length))

    github, bearer, password, assigned, pem = map(random, (36, 40, 14, 24, 64))
    private = f"-----BEGIN RSA PRIVATE KEY-----\n{pem}\n{random(64)}\n-----END RSA PRIVATE KEY-----"
    run = coding_run(1)
    turns = [
        Turn(f"The password is {password}.", "cat .env", f"DB=postgres://bob:{password}@db/x"),
        Turn("", f'curl -H "Authorization: Bearer {bearer}" host', f'{{"api_key": "{assigned}"}}'),
        Turn("", "cat id_rsa", private),
        Turn("", "cat notes", json.dumps(f"mine:\nghp_{github}\n")),
    ]
    run = run._replace(task=f"Push with ghp_{github}.", turns=turns + run.turns)
    build(save(tmp_path / "runs", run), tmp_path / "out")
    written = b"".join(contents(tmp_path / "out").values()).decode()
    assert "postgres://bob:[REDACTED]@db/x" in written
    assert [s for s in (github, bearer, password, assigned, pem) if s[:10] in written] == []


def test_nothing_is_written_without_the_scanner(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kingfisher_sdk", None)
    path = save(tmp_path / "runs", coding_run(1))
    refused = aptbench("build", path, "--assume-successful", "--output-dir", tmp_path / "out")
    assert (refused.code, (tmp_path / "out").exists()) == (2, False)
    assert "pip install 'aptbench-callback[build]'" in refused.err


def test_credentials_of_no_known_issuer_are_redacted(redact):
    secret = "".join(Random(1).choices(ascii_letters + digits * 2, k=44))
    for form in (
        *("SECRET_KEY={}", "AZURE_OPENAI_KEY={}", 'DB_PASS="a$b&{}"', "TOKEN=head.{}"),
        *("wandb login {}", "curl -u bob:{} host", "mysql -u root -p{} db", "Cookie: id={}"),
        *("SECRET_KEY = 'a({}'", "-----BEGIN OPENSSH PRIVATE KEY-----\n{}"),
    ):
        assert secret[-8:] not in redact(form.format(secret)), form


def test_ordinary_text_is_left_alone(redact):
    text = "token = base64_encoder(x)\npytest tests/test_token tests/test_oauth2_flow.py::test_x"
    assert redact(f"mongodb://root:test@db\n{text}").endswith(text)
