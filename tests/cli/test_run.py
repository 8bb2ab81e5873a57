"""The run command. Most tests call it in a fork, which saves the command's own import of torch."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from report_support import command
from support import wait_until

import zerolink_mp as mp
from zerolink_mp._cli import main

pytestmark = pytest.mark.isolated


@pytest.fixture
def launch(tmp_path, monkeypatch, fork):
    """Starts the command in `tmp_path`, where `source` is program.py."""
    monkeypatch.chdir(tmp_path)

    def become_command(words):
        for fd, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), fd)
        sys.exit(main(["run", *words]))

    def launch(source, *words):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        (process := fork.Process(target=become_command, args=(words or ["program.py"],))).start()
        return process

    return launch


def outcome(process):
    wait_until(lambda: process.exitcode is not None, 80)
    with open("out") as out, open("err") as err:
        return process.exitcode, out.read(), err.read()


DESCRIBE = """
    import signal, sys

    print(sys.argv, sys.path, __name__, __file__, __package__, sys.modules["__main__"].__dict__ is globals())
    print([signal.getsignal(number) for number in range(1, 32)], "torch" in sys.modules)
"""


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"], ["-mprogram"], ["--", "program.py"]])
@pytest.mark.parametrize("ending", ["sys.exit(7)", "1 / 0"])
def test_the_program_sees_and_ends_as_it_does_under_python(launch, program, ending):
    words = [*program, "--", "-h", "-m", "two words", "", "--"]
    ours = outcome(launch(f"{DESCRIBE}    {ending}", *words))
    theirs = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert ours == (theirs.returncode, theirs.stdout, theirs.stderr)


def test_where_a_process_cannot_be_replaced_it_waits_for_the_program(launch, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        process = launch("import os, sys; print(os.getppid(), sys.argv[1:]); sys.exit(7)", "program.py", "two words")
    assert outcome(process) == (7, f"{process.pid} ['two words']\n", "")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -15), (signal.SIGINT, -2), (signal.SIGUSR1, 3)])
def test_signals_reach_the_program_itself(launch, number, status):
    process = launch("""
        import os, signal, sys, time

        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
        os.mkdir(str(os.getpid()))
        while True:
            time.sleep(0.01)
    """)
    wait_until(lambda: os.path.exists(str(process.pid)))
    os.kill(process.pid, number)
    assert outcome(process)[0] == status


@pytest.mark.parametrize(
    "first", ["import torch.utils.data", pytest.param("import zerolink_mp", marks=pytest.mark.slow), "Queue()"]
)
def test_it_installs_at_the_first_need_and_after_the_programs_own_settings(launch, first):
    """The check runs in a grandchild that subprocess starts, as a rank of torchrun is."""
    program = f"""
        import os, subprocess, sys
        from multiprocessing import Queue

        if not sys.argv[1:]:
            sys.exit(subprocess.call([sys.executable, __file__, "rank"]))
        os.environ["OMP_NUM_THREADS"] = "1"
        {first}
        torch = sys.modules["torch"]
        torch.multiprocessing.set_start_method("fork", force=True)
        print(*(type(made).__module__.split(".")[0] for made in (
            iter(torch.utils.data.DataLoader([1], num_workers=1)), Queue(), torch.multiprocessing.Lock()
        )), torch.get_num_threads(), type(torch.__loader__).__name__)
    """
    assert outcome(launch(program)) == (0, "zerolink_mp zerolink_mp zerolink_mp 1 SourceFileLoader\n", "")


def test_the_users_own_sitecustomize_still_runs(launch, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("runs = print('ran')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    assert outcome(launch("import sitecustomize; sitecustomize.runs")) == (0, "ran\n", "")


def test_a_python_that_lacks_the_package_is_left_alone(launch, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    program = """
        import os, subprocess

        os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].split(os.pathsep)[0]
        subprocess.run(["bare/bin/python", "-c", "import multiprocessing as m; print(type(m.Queue()).__module__)"])
    """
    assert outcome(launch(program)) == (0, "multiprocessing.queues\n", "")


def test_with_the_pool_off_the_program_runs_the_standard_way(launch, monkeypatch):
    monkeypatch.setenv("ZEROLINK_DISABLE", "1")
    program = """
        import multiprocessing, torch

        multiprocessing.set_start_method("fork")
        print(type(multiprocessing.Queue()).__module__, *torch.utils.data.DataLoader([1], num_workers=1))
    """
    assert outcome(launch(program)) == (0, "multiprocessing.queues tensor([1])\n", "")


OPTIONS = "import sys; print(sys.stdout.write_through, sys.warnoptions, sys.argv[1:])"


@pytest.mark.parametrize(
    "options",
    [
        ["-W", "once", "-um", "zerolink_mp"],
        pytest.param(["-u", "-Wonce", "-m", "zerolink_mp"], marks=pytest.mark.slow),
        pytest.param(["-uWonce", "-mzerolink_mp"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_the_options_of_python_reach_the_program(options, monkeypatch):
    for variable in ("PYTHONUNBUFFERED", "PYTHONWARNINGS"):
        monkeypatch.delenv(variable, raising=False)
    result = subprocess.run([sys.executable, *options, "run", "-", "-m"], input=OPTIONS, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "True ['once'] ['-m']\n")


@pytest.mark.slow
def test_an_option_of_python_that_would_turn_it_off_is_refused():
    words, folder = [sys.executable, "-E", "-m", "zerolink_mp", "run", "-"], Path(mp.__file__).parents[1]
    result = subprocess.run(words, input=OPTIONS, cwd=folder, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "") and "would turn it off" in result.stderr


@pytest.mark.parametrize("words", [[], ["-m"], ["-u", "program.py"]])
def test_a_command_that_names_no_program_is_refused(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("run", *words)
    assert "usage: zerolink run" in capsys.readouterr().err


@pytest.mark.parametrize(("word", "remedy"), [("no such.py", "Give the path"), ("python3", "Leave"), ("sh", "If '/")])
def test_a_missing_file_is_refused(word, remedy, capsys):
    assert command("run", word, "x") == (2, "")
    assert f"there is no file {word!r}. {remedy}" in capsys.readouterr().err


def test_the_command_itself_does_not_import_torch():
    entry = "import sys, _zerolink_mp_command as command; sys.modules['torch'] = None; sys.exit(command.main())"
    result = subprocess.run([sys.executable, "-c", entry, "run", "-"], input="print(7)", capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "7\n", "")
