"""The commands in the manual. All are parsed, and those for a single machine are run at a small scale."""

import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack, chdir
from functools import cache
from pathlib import Path

import httpx
import pytest
from browsing import TOKEN, serve_runs
from helpers import COMMAND
from in_process import invoke_cli, replace_ray
from simulation import TablePool, simulate_run
from typer.main import get_command

import ghostgraft
from ghostgraft.cli import app
from ghostgraft.driver import run_driver
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.orchestrator.config.schema import SETTING_FIELDS
from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.reporting.run_index import RunIndex
from ghostgraft.orchestrator.strategies import STRATEGIES
from ghostgraft.workers.data import write_rings

ROOT = Path(__file__).parents[1]
ROOT_COMMAND = get_command(app)
TEXT_BY_PAGE = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
USES_GHOSTGRAFT = re.compile(r"^(import )?ghostgraft", re.MULTILINE)
# tests/dashboard/server/test_hosts.py covers several machines.
NEEDS_OTHER_MACHINES = re.compile(r"10\.0\.0\.1|srun|/mnt/|docker|jetson")
SMALL_SETTINGS = {
    "imgsz": 64,
    "epochs": 1,
    "effort": 0.01,
    "min_baseline_map50": 0,
    "trials": 1,
    "precision": "fp32",
    "space": "small.yaml",
    "workers": 1,
    "gpus_per_trial": 0,
}
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL_SETTINGS.items()]


def list_runnable_blocks(language):
    return [
        pytest.param(code, id=f"{page}-{index}")
        for page, text in TEXT_BY_PAGE.items()
        if page != "papers.md"  # tests/interfaces/test_papers.py runs its presets and its comparison
        for index, (block_language, code) in enumerate(CODE_BLOCK.findall(text))
        if block_language == language and USES_GHOSTGRAFT.search(code) and not NEEDS_OTHER_MACHINES.search(code)
    ]


def find_code_blocks(text, language):
    return [code for block_language, code in CODE_BLOCK.findall(text) if block_language == language]


def parse_script(script):
    """Yield the arguments of each ghostgraft command in a shell script."""
    for line in re.findall(r"(?:^|\s)ghostgraft (.*)", script.replace("\\\n", " ")):
        yield shlex.split(re.split(r"\s[&|>]", line)[0], comments=True)


def parse_page(text):
    return [arguments for script in find_code_blocks(text, "sh") for arguments in parse_script(script)]


def resolve_command(arguments):
    """Return the subcommand that `arguments` name, and its remaining arguments."""
    command = ROOT_COMMAND
    while hasattr(command, "commands") and arguments and not arguments[0].startswith("-"):
        command = command.commands[arguments[0]]
        arguments = arguments[1:]
    return command, arguments


def validate_command(arguments):
    command, command_arguments = resolve_command(arguments)
    values = command.make_context(command.name, list(command_arguments)).params
    if command.name in ("search", "submit", "compare"):
        settings = {name: values[name] for name in SETTING_FIELDS if values.get(name) not in (None, ())}
        if command.name == "compare":
            settings["task"] = "compare"
        load_config(settings | {"data": "data", "model": "model", "out": "out", "space": None})


@pytest.mark.parametrize("page", TEXT_BY_PAGE)
def test_each_command_in_a_block_is_accepted(page):
    for arguments in parse_page(TEXT_BY_PAGE[page]):
        validate_command(arguments)


@pytest.mark.parametrize("page", TEXT_BY_PAGE)
def test_each_command_in_a_sentence_exists_with_its_flags(page):
    for mention in re.findall(r"`ghostgraft\s([^`]+)`", CODE_BLOCK.sub("", TEXT_BY_PAGE[page])):
        command, _ = resolve_command(mention.split())
        flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert set(re.findall(r"--[\w-]+", mention)) <= flags | {"--help"}, mention


@pytest.mark.parametrize("line", ["serach", "search --max-dorp 1", "search --max-drop 200", "export run"])
def test_an_invalid_command_would_be_detected(line):
    assert sum(len(parse_page(text)) for text in TEXT_BY_PAGE.values()) > 20
    [arguments] = parse_page(f"```sh\nghostgraft {line}  # a comment\n```")
    with pytest.raises(Exception, match=r"serach|max.d|out"):
        validate_command(arguments)


@cache
def check_server_starts(*arguments):
    """Run a `serve` command until its page loads. Several pages show the same command, which is run once."""
    with subprocess.Popen([*COMMAND, *arguments, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stderr.readline())[0]
            assert httpx.get(url, timeout=60, trust_env=False).is_success
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def input_directory(teacher_pt, tmp_path_factory):
    """The reader's files, under the names that the manual gives them."""
    directory = tmp_path_factory.mktemp("manual")
    write_rings(directory / "my-data", train=16, val=8, test=8, size=64, seed=0)
    shutil.copytree(directory / "my-data" / "images" / "test", directory / "photos")
    shutil.make_archive(directory / "photos", "zip", directory / "my-data")
    shutil.copytree(ROOT / "examples", directory / "examples")
    shutil.copy(teacher_pt, directory / "best.pt")
    (directory / "small.yaml").write_text("sites: [3]")
    return directory


@pytest.fixture
def working_directory(input_directory, tmp_path, monkeypatch):
    """A copy of `input_directory` as the current directory. Searches run in this process."""
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "home"))
    monkeypatch.setenv("GHOSTGRAFT_TOKEN", TOKEN)
    with replace_ray():
        yield Path.cwd()


@pytest.mark.parametrize("code", list_runnable_blocks("python"))
def test_each_python_block_runs(code, working_directory, monkeypatch):
    search = ghostgraft.search
    monkeypatch.setattr(ghostgraft, "search", lambda **settings: search(**settings | SMALL_SETTINGS))
    exec(code, {})


@pytest.mark.parametrize("script", list_runnable_blocks("sh"))
def test_each_shell_block_runs(script, working_directory, monkeypatch):
    runs_directory = working_directory / "runs"
    if "runs/parts" in script and "--out runs/parts" not in script:
        shutil.copytree(ROOT / "tests" / "stored" / "format-3" / "run", runs_directory / "parts")
    with ExitStack() as stack:
        if "ghostgraft submit" in script:
            runs_directory.mkdir(exist_ok=True)
            url = stack.enter_context(serve_runs(runs_directory))
            monkeypatch.setenv("GHOSTGRAFT_SERVER", url)
            script = script.replace("URL", url)
        for arguments in parse_script(script):
            if arguments[0] == "serve":
                check_server_starts(*arguments)
                continue
            flags = SMALL_FLAGS if arguments[0] in ("search", "submit") else []
            if flags and "yolov5n" in arguments:  # the other blocks measure latency, on a model that exports faster
                flags = [*flags, "--objective=flops"]
            invoke_cli(*arguments, *flags)
            if arguments[0] == "submit":
                [queued_run] = RunIndex(runs_directory).list_directories()
                with chdir(working_directory):  # the driver changes the current directory
                    run_driver(queued_run)
    for run in runs_directory.glob("[!.]*"):
        assert ghostgraft.show(run).state == "finished"


def test_the_manuals_strategy_runs_a_search(tmp_path, monkeypatch):
    namespace = {}
    exec(find_code_blocks(TEXT_BY_PAGE["extending.md"], "python")[0], namespace)
    monkeypatch.setitem(STRATEGIES, "greedy", namespace["Singles"])
    run = simulate_run(tmp_path / "run", TablePool({1: 0.2, 2: 0, 3: 5}))
    assert (get_best_trial(run).plan, run.result.reason) == ("2=ghost", "every option has been tried")
