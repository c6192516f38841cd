"""Drives the built-in templates for agents with E2B's SDKs. The argument is the name of a check."""

import base64
import sys

import e2b
from e2b_code_interpreter import Sandbox


def same(seen, expected):
    assert seen == expected, f"{seen!r} is not {expected!r}"


def times_out(sandbox, code, **options):
    try:
        sandbox.run_code(code, timeout=2, **options)
    except e2b.TimeoutException:
        return
    raise AssertionError("the code has ended")


def tools(_):
    with e2b.Sandbox.create() as sandbox:
        sandbox.commands.run("for tool in python pip node yarn git gcc make ps ss; do command -v $tool || exit; done")
        sandbox.files.write("tiny/tiny.py", "def main(): print('ran')")
        setup = "import setuptools; setuptools.setup(name='tiny', py_modules=['tiny'], entry_points={'console_scripts': ['tiny=tiny:main']})"  # noqa: E501
        sandbox.files.write("tiny/setup.py", setup)
        same(sandbox.commands.run("pip install -q --no-index ./tiny && tiny && sudo whoami").stdout, "ran\nroot\n")


def results(sandbox):
    table = sandbox.run_code("import pandas; pandas.DataFrame({'a': [1.5, None]})").results[0]
    same([table.data, "<table" in table.html], [{"a": [1.5, None]}, True])
    same(sandbox.run_code("{'a': [1]}").results[0].json, {"a": [1]})
    code = "import matplotlib.pyplot as p; p.bar(['x', 'y'], [3, 4]); p.title('T'); p.show()"
    chart = sandbox.run_code(code).results[0]
    same([base64.b64decode(chart.png)[:4], chart.chart.title, chart.chart.elements[0].value], [b"\x89PNG", "T", 3])
    same(sandbox.run_code("[pandas.Timestamp('2026-01-02')]").results[0].json, ["2026-01-02T00:00:00"])
    same(sandbox.run_code("import plotly.express as px; px.bar(x=[1], y=[2])").error, None)
    error = sandbox.run_code("1 / 0").error
    same([error.name, "1 / 0" in error.traceback, "\x1b" in error.traceback], ["ZeroDivisionError", True, False])


def shared_files(sandbox):
    sandbox.run_code("import os; os.mkdir('made'); open('made/file', 'w').close()")
    same(sandbox.commands.run("echo more >> made/file && touch made/other && cat made/file").stdout, "more\n")


def own_start(_):
    ready = "curl -sf localhost:49999/health && curl -sf localhost:8000"
    template = e2b.Template().from_template("code-interpreter-v1")
    e2b.Template.build(template.set_start_cmd("sudo /root/.jupyter/start-up.sh & python -m http.server", ready), "both")
    with Sandbox.create("both") as one, Sandbox.create("both") as other:
        draws = [sandbox.run_code("import numpy; numpy.random.rand()").text for sandbox in (one, other)]
        assert None not in draws and draws[0] != draws[1], draws


def streaming(sandbox):
    # The code goes on only once its first line has arrived here.
    code = "import os, time\nprint('go', flush=True)\nwhile not os.path.exists('/tmp/go'): time.sleep(0.05)"
    same(sandbox.run_code(code, on_stdout=lambda _: sandbox.files.write("/tmp/go", "")).error, None)


def languages(sandbox):
    sandbox.run_code("import { sep } from 'node:path'; const a = await Promise.resolve(2)", language="js")
    same(sandbox.run_code("const b = a + sep + require('os').type(); b", language="js").text, "2/Linux")
    same(sandbox.run_code("throw new RangeError('no')", language="js").error.name, "RangeError")
    same(sandbox.run_code("enum E { A, B }; const n: number = E.B; n", language="ts").text, "1")
    sandbox.run_code("cd /tmp", language="bash")
    same(sandbox.run_code("pwd", language="bash").logs.stdout, ["/tmp\n"])


def variables(sandbox):
    value = "a'\"\t\\\n$é"
    for language, code in [
        ("python", "import os; print(os.environ.get('OWN', 'unset') + os.environ['SHARED'])"),
        ("js", "console.log((process.env.OWN ?? 'unset') + process.env.SHARED)"),
        ("bash", 'printf "%s\\n" "${OWN-unset}$SHARED"'),
    ]:
        same("".join(sandbox.run_code(code, language=language, envs={"OWN": value}).logs.stdout), f"{value}!\n")
        same("".join(sandbox.run_code(code, language=language).logs.stdout), "unset!\n")


def interrupts(sandbox):
    for language, define, endless, show in [
        ("python", "kept = 7", "while True: pass", "print(kept)"),
        ("js", "let kept = 7", "while (true) {}", "console.log(kept)"),
        ("bash", "kept=7", "sleep 600", "echo $kept"),
    ]:
        sandbox.run_code(define, language=language)
        times_out(sandbox, endless, language=language)
        same(sandbox.run_code(show, language=language, timeout=60).logs.stdout, ["7\n"])


def stuck(sandbox):
    times_out(sandbox, "import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass")
    execution = sandbox.run_code("20 + 22", timeout=120)
    same([execution.text, "restarted" in execution.logs.stderr[0]], ["42", True])


def contexts(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    same(sandbox.run_code("import os; x = os.getcwd(); x", context=context).text, "/tmp")
    same(sandbox.run_code("x").error.name, "NameError")
    times_out(sandbox, "import signal; signal.signal(2, signal.SIG_IGN)\nwhile True: pass", context=context)
    sandbox.restart_code_context(context)
    same(sandbox.run_code("x", context=context).error.name, "NameError")
    sandbox.remove_code_context(context)
    assert context.id not in [other.id for other in sandbox.list_code_contexts()]


def deaths(sandbox):
    same(sandbox.run_code("import os; os._exit(1)").error.name, "KernelDied")
    same(sandbox.run_code("1 + 1").text, "2")
    sandbox.commands.run("sudo pkill -KILL -x python3; until curl -sf localhost:49999/health; do sleep 0.1; done")
    same(sandbox.run_code("2 + 2").text, "4")


def copies(sandbox):
    sandbox.run_code("import random, numpy; x = 20")
    sandbox.run_code("const y = 21", language="js")
    sandbox.pause()
    sandbox.connect()
    draws = set()
    for copy in [*sandbox.fork(count=2), sandbox]:
        same([copy.run_code("x").text, copy.run_code("y", language="js").text], ["20", "21"])
        draws |= {copy.run_code(code).text for code in ("random.random()", "numpy.random.rand()")}
        if copy is not sandbox:
            copy.kill()
    same(len(draws), 6)


def derived(_):
    template = e2b.Template().from_template("code-interpreter-v1").run_cmd("echo 'answer = 42' > mine.py")
    e2b.Template.build(template, "mine")
    with Sandbox.create("mine") as sandbox:
        same(sandbox.run_code("import mine; mine.answer").text, "42")


def prepared(_):
    template = (
        e2b.Template().from_template("node").set_start_cmd("python3 -m http.server 8100", e2b.wait_for_port(8100))
    )
    e2b.Template.build(template, "prepared")
    with e2b.Sandbox.create("prepared") as sandbox:
        same(sandbox.commands.run("git --version >/dev/null && pgrep -c python3 && sudo id -u").stdout, "1\n0\n")


with Sandbox.create(envs={"SHARED": "!"}) as created:
    globals()[sys.argv[1]](created)
