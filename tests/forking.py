"""Runs Python in a process forked from one that has imported the libraries.

Importing them is most of a tiny run's time. One server also has the plugin, and the other has not.
"""

import functools
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path

from allennlp_compat.patch import replaced

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloading"])
_WITHOUT_PLUGIN = forkserver.ForkServer()
_WITHOUT_PLUGIN.set_forkserver_preload(["tests.libraries"])


def _take_over(environment, outputs):
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    multiprocessing.set_start_method("fork", force=True)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)


def _work(environment, outputs, function, *arguments):
    _take_over(environment, outputs)
    function(*arguments)


def _python(arguments, environment, streams, folder, has_own_session):
    import torch.multiprocessing

    source, *outputs = streams
    _take_over(environment, outputs)
    sys.stdin = source.open(encoding="utf-8")
    os.dup2(sys.stdin.fileno(), 0)
    os.chdir(folder)
    if has_own_session:
        os.setsid()

    def spawn(function, args, nprocs):
        """Workers come from the same server, and get their arguments pickled as under spawn."""
        work = functools.partial(_work, dict(os.environ), outputs, function)
        torch.multiprocessing.start_processes(work, args, nprocs, start_method="forkserver")

    forkserver._forkserver.ensure_running = lambda: None  # it would start another
    torch.multiprocessing.spawn = spawn
    flag, *sys.argv = arguments
    try:
        if flag == "-m":
            runpy.run_module(sys.argv[0], run_name="__main__")
        else:
            exec(sys.argv[0], {"__name__": "__main__"})
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


def python(
    *arguments,
    has_plugin=False,
    env=None,
    cwd=".",
    input="",
    terminal=None,
    start_new_session=False,
):
    """As `python -m` or `python -c`. Output goes to the device `terminal`, if one is given."""
    server = forkserver._forkserver if has_plugin else _WITHOUT_PLUGIN
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("stdin", "stdout", "stderr")]
        for path, text in zip(files, (input, "", "")):
            path.write_text(text, encoding="utf-8")
        streams = [files[0], terminal, terminal] if terminal else files
        settings = dict(env or os.environ), streams, os.path.abspath(cwd), start_new_session
        process = _CONTEXT.Process(target=_python, args=(arguments, *settings))
        with replaced(forkserver, "connect_to_new_process", server.connect_to_new_process):
            process.start()
        process.join(300)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(arguments, 300)
        texts = (path.read_text(encoding="utf-8") for path in files[1:])
        return subprocess.CompletedProcess(arguments, process.exitcode, *texts)
