"""turnkeep as a newcomer gets it: `make run` in a fresh copy, a wheel, or a git URL."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from tests.deployment.programs import ROOT, free_port, run, serving

pytestmark = pytest.mark.timeout(900)

UV = ROOT / "scripts/uv"
KEY = "installed-key"
LIBRARY_CONVERSATION = """
from openai import OpenAI
from turnkeep import ChatSession

session = ChatSession(OpenAI(), model="m")
session.send("I am muzi.")
print(session.send("Who am I?"))
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository with the files of this one, committed or not, and nothing set up."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--out-dir", folder, cwd=checkout)
    (built,) = folder.glob("*.whl")
    return built.as_uri()


@pytest.fixture
def git_url(checkout):
    return f"git+{checkout.as_uri()}"


@pytest.fixture
def model_settings(provider):
    provider.script("Hello.", lambda request: f"You said: {request.texts[0]}")
    return {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "sk-test", "TURNKEEP_MODEL": "m"}


def install(requirement, folder):
    """The programs of a new environment that has only `requirement`."""
    lock = ROOT / "requirements/project.txt"
    run(UV, "venv", "--python", sys.executable, "env", cwd=folder)
    run(UV, "pip", "install", "--python", "env", "--constraints", lock, requirement, cwd=folder)
    return folder / "env/bin"


def say(port, content):
    response = httpx2.post(
        f"http://127.0.0.1:{port}/v1/sessions/user123/turns",
        headers={"Authorization": f"Bearer {KEY}"},
        json={"content": content},
        timeout=300,
    )
    assert response.status_code == 200, response.text
    return response.json()


def test_the_bare_wheel_is_the_library(wheel, model_settings, tmp_path):
    programs = install(f"turnkeep @ {wheel}", tmp_path)

    said = run(programs / "python", "-c", LIBRARY_CONVERSATION, env=model_settings, cwd=tmp_path)
    command = subprocess.run([programs / "turnkeep"], capture_output=True, text=True)

    assert said == "You said: I am muzi.\n"
    assert command.returncode != 0
    assert "[cli]" in command.stderr
    assert "Traceback" not in command.stderr


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_the_cli_extra_holds_a_conversation_and_serves_the_console(
    request, source, model_settings, tmp_path
):
    programs, port = (
        install(f"turnkeep[cli] @ {request.getfixturevalue(source)}", tmp_path),
        free_port(),
    )
    serve = (programs / "turnkeep", "serve", "--port", str(port), "--api-key", KEY)

    with serving(*serve, port=port, log=tmp_path / "log", env=model_settings, cwd=tmp_path):
        say(port, "I am muzi.")
        assert say(port, "Who am I?")["reply"] == "You said: I am muzi."

        page = httpx2.get(f"http://127.0.0.1:{port}/console")
        assets = re.findall(r'(?:src|href)="([^"#:]+)"', page.text)
        assert any(asset.endswith(".js") for asset in assets)
        for asset in assets:
            assert httpx2.get(page.url.join(asset)).status_code == 200, asset


def test_make_run_talks_to_a_real_model_and_goes_on_after_a_kill(checkout, tmp_path):
    port = free_port()
    python_and_make = os.pathsep.join([str(Path(sys.base_prefix, "bin")), os.defpath])

    def make_run():
        return serving(
            *(shutil.which("make"), "run", f"PORT={port}", f"ARGS=--api-key {KEY}"),
            port=port,
            log=tmp_path / "log",
            env={"PATH": python_and_make, "MAKEFLAGS": ""},
            cwd=checkout,
            patience=600,
        )

    with make_run():
        # At temperature 0 a small model gives the same answer every time.
        created = httpx2.post(
            f"http://127.0.0.1:{port}/v1/sessions",
            headers={"Authorization": f"Bearer {KEY}"},
            json={"id": "user123", "params": {"temperature": 0, "max_tokens": 40}},
            timeout=300,  # The port is open while the model loads.
        )
        assert created.status_code == 201, created.text
        say(port, "Hello, my name is Muzi.")
        assert "muzi" in say(port, "What is my name?")["reply"].lower()

    with make_run():
        turn = say(port, "Tell me my name again.")

    assert turn["round"] == 3
    assert "muzi" in turn["reply"].lower()
