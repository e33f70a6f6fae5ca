import re
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from support import ROOT

from aptbench_callback import UsageError
from aptbench_callback.config.loading import choose_context, load_settings
from aptbench_callback.config.settings import Settings, SidecarSettings, walk
from aptbench_callback.items.item_sets import official_manifest, select


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"every_step": 5}, "Did you mean every_steps"),
        ({"every_steps": 0}, "every_steps"),
        ({"every_steps": "often"}, "every_steps"),
        ({"every_steps": 2.5}, "every_steps"),
        ({"every_steps": 5, "every_tokens": 5}, "every_tokens"),
        ({"mode": "sync"}, "mode"),
        ({"items": None}, "items"),
        ({"tasks": []}, "tasks"),
        ({"rows": "5"}, "rows"),
        ({"sidecar": [6]}, "sidecar"),
        ({"sidecar": {"device": 6}}, "sidecar.devices"),
        ({"sidecar": {"devices": ["cuda:6"]}}, "sidecar.devices"),
        ({"sidecar": {"devices": [6, 6]}}, "sidecar.devices"),
        ({"sidecar": {"share": 20}}, "sidecar.share"),
        ({"sidecar": {"vllm_args": "--enforce-eager"}}, "sidecar.vllm_args"),
        ({"sidecar": {"vllm_args": {"--api-key": "secret"}}}, "sidecar.vllm_args"),
        ("quik", "quick"),
    ],
)
def test_a_wrong_setting_is_named(given, named):
    with pytest.raises(UsageError, match=named):
        load_settings(given)


def test_settings_are_taken_as_people_write_them(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_bytes(
        b"\xef\xbb\xbfevery_tokens: 1e9\r\n\r\nMode: Blocking\r\nlimit: 5\r\nsidecar:\r\n"
    )
    overrides = {"limit": None, "tasks": "swe, action", "sidecar.devices": 6, "items": Path("/x")}
    settings = load_settings(file, OmegaConf.create({"sidecar": {"restarts": 0}}), overrides)
    assert settings == Settings(
        every_tokens=10**9,
        mode="blocking",
        tasks=["swe", "action"],
        items="/x",
        sidecar=SidecarSettings(devices=[6], restarts=0),
    )


def test_each_setting_reads_its_own_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(
        "sidecar: {vllm_args: {hf_overrides: {eps: 1e-5}}, restarts: +010}\n"
        "limit: 0_10\nbaseline: 1.10\nrows: 10:20\ntasks: [no, 0x1]\nladder: yes\n"
        "max_context: 0x1000\nevery_steps: ${limit}\ncontrol: [web=a.txt, code.txt]"
    )
    settings = load_settings("mine.yaml")
    assert settings.sidecar.vllm_args == {"hf_overrides": {"eps": 1e-5}}
    assert (settings.sidecar.restarts, settings.limit, settings.every_steps) == (10, 10, 10)
    assert settings.max_context == 4096
    assert (settings.baseline, settings.rows) == (str(tmp_path / "1.10"), "10:20")
    assert (settings.tasks, settings.ladder) == (["no", "0x1"], True)
    assert settings.controls == {"web": f"{tmp_path}/a.txt", "code": f"{tmp_path}/code.txt"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("limit: [", "line 1"),
        ("- limit", "name: value"),
        ("format: 2", "Upgrade"),
        ("mode: async\nevery_steps: 1:30", "line 2: every_steps should be a valid integer"),
        ("sidecar:\n  devices: 6:7", "line 2: sidecar.devices .* not '6:7'"),
        ("limit: ${nothing}", "line 1: limit: .*nothing"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_settings(tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("preset", "tasks"), [("quick", 17), ("swe", 8), ("dr", 9), ("paper", 17), ("small", 8)]
)
def test_presets_choose_their_tasks(preset, tasks):
    assert len(select(official_manifest().tasks, load_settings(preset).tasks)) == tasks


def test_the_manual_lists_every_setting():
    listed = re.findall(r"^\| `([a-z_.]+)` \|", (ROOT / "docs/settings.md").read_text(), re.M)
    assert {name for name, _ in walk()} <= set(listed)


def test_the_window():
    assert choose_context(Settings(), 8192) == 4096
    assert choose_context(Settings(), 1024) == 1024
    assert choose_context(Settings(protocol="official"), 8192) == 8192
    assert choose_context(Settings(), 32768, kept=2048) == 2048
    assert choose_context(Settings(max_context=32768), 32768, kept=2048) == 32768
    with pytest.raises(UsageError, match="max_context"):
        choose_context(Settings(max_context=2048), 1024)
