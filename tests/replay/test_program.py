"""A program under `opvet run` lives as it would under `python`. These need no torch."""

import json
import signal

import pytest

from opvet._cli.main import main

RUN = ("-m", "opvet", "run")
NOTHING = "the program\n  watch   skipped"
SURROUNDINGS = """
    import atexit, pickle, sys, threading
    names = sorted(name for name in globals() if name.startswith("__"))
    print(names, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
    print(sys.argv, sys.path, sys.flags.optimize, sys.stdout.write_through, input())
    print("torch" in sys.modules, globals() is vars(sys.modules["__main__"]))
    class Local: pass
    atexit.register(lambda: print("at exit", len(pickle.dumps(Local))))
    threading.Thread(target=lambda: print(threading.main_thread().join(), "thread")).start()
"""


@pytest.mark.parametrize("program", [["folder/__main__.py"], ["-m", "folder"], ["folder"]], ids=str)
def test_the_surroundings_are_pythons(python, tmp_path, program):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "json.py").write_text("raise SystemExit('opvet imported this')")
    arguments = [*program, "-h", "--", "--o", "--format=html", "-m", "a b", ""]
    plain = python("-Ou", *arguments, **{"folder/__main___py": SURROUNDINGS})
    watched = python("-Ou", *RUN, *arguments)
    assert (plain.returncode, watched.returncode, watched.stderr) == (0, 0, "")
    assert watched.stdout.startswith(plain.stdout + NOTHING)


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        ("import sys; sys.exit(7)", "INCOMPLETE: the program exited with status 7"),
        ("import sys; sys.exit('why')", "INCOMPLETE: the program exited with status 1"),
        ("import sys; sys.exit(0)", "ok: no findings"),
        ("def f():\n  1 / 0\nf()", "INCOMPLETE: the program raised ZeroDivisionError at a.py:2"),
        ("(", "INCOMPLETE: the program raised SyntaxError;"),
        ("import atexit, os; atexit.register(os._exit, 9)", "status 9 as it shut down"),
        ("import os\nif os.fork(): os.wait()\nelse: exit(3)", "ok: no findings"),
    ],
)
def test_the_status_and_the_traceback_are_pythons(python, source, verdict):
    plain, watched = python("a.py", a_py=source), python(*RUN, "a.py")
    assert (watched.returncode, watched.stderr) == (plain.returncode, plain.stderr)
    assert verdict in watched.stdout.splitlines()[-1]


def test_an_exit_that_skips_the_replay_is_no_pass(python):
    done = python(*RUN, "--format", "json", "a.py", a_py="import os; os._exit(0)")
    assert done.returncode == 2 and "exited with status 0" in json.loads(done.stdout)["incomplete"]


@pytest.mark.parametrize(
    ("sent", "verdict"),
    [(signal.SIGINT, "was interrupted at a.py:3"), (signal.SIGTERM, "was ended by SIGTERM")],
)
def test_a_signal_is_passed_on(python, sent, verdict):
    source = """import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
print("ready", flush=True); time.sleep(600)"""
    process = python(*RUN, "a.py", a_py=source, wait=False)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(sent)
    assert verdict in process.communicate()[0] and process.returncode == 128 + sent


def test_a_missing_module_could_not_run(python):
    done = python(*RUN, "-m", "absent")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "opvet run: No module named absent\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["absent.py"], "cannot run absent.py: there is no such file"),
        (["python", "a.py"], "Leave out `python`"),
        (["--known", "absent.json", "a.py"], "cannot read the known findings"),
        (["--output", "absent/report.json", "a.py"], "no such folder"),
        (["--budget", "-1", "a.py"], "is not a size"),
        (["--budget", "1 cup", "a.py"], "is not a size"),
    ],
)
def test_a_bad_command_is_refused_before_the_run(arguments, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_text("print('ran')")
    with pytest.raises(SystemExit) as ended:
        raise SystemExit(main(["run", *arguments]))
    out, err = capfd.readouterr()
    assert (ended.value.code, out) == (2, "") and message in err
