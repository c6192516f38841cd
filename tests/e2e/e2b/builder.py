"""Drives the template builder of E2B's Python SDK. The argument is the name of a check."""

import json
import os
import pathlib
import sys
import time
import traceback
import urllib.request

import e2b
from e2b import Sandbox


def same(seen, expected):
    assert seen == expected, f"{seen!r} is not {expected!r}"


def new():
    return e2b.Template(file_context_path="context")


def write(files):
    for name, text in files.items():
        path = pathlib.Path("context", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def build(template, name, **options):
    """Returns the build's log."""
    lines = []
    e2b.Template.build(template, name, on_build_logs=lambda entry: lines.append(entry.message), **options)
    return lines


def run_in(name, line):
    with Sandbox.create(name) as sandbox:
        return sandbox.commands.run(line).stdout


def copies():
    write({"one.txt": "1", "src/a.py": "a", "src/deep/b.py": "b", "src/deep/c.md": "c"})
    os.symlink("a.py", "context/src/link")
    template = new().from_base_image().set_workdir("/app").copy("one.txt", "renamed", mode=0o600)
    template = template.copy("src", "all", user="root").copy("src/**/*.py", "some/").copy("one.txt", ".")
    build(template, "copies")
    listing = run_in("copies", "find . ! -type d -printf '%p %u %m %l\\n' | sort").splitlines()
    expected = [f"all/{name} root 644 " for name in ("a.py", "deep/b.py", "deep/c.md")] + ["all/link root 777 a.py"]
    expected += ["one.txt user 644 ", "renamed user 600 ", "some/a.py user 644 ", "some/deep/b.py user 644 "]
    same(listing, [f"./{line}" for line in expected])


def variables():
    template = new().from_base_image().set_envs({"A": "a"}).set_envs({"B": "${A}b"}).run_cmd("echo $B > built")
    build(template.set_start_cmd("echo $B > started", e2b.wait_for_file("started")), "variables")
    same(run_in("variables", "cat built started; echo ${B-unset}"), "ab\nab\nunset\n")


def dockerfile():
    write({"page": "served"})
    text = "FROM e2bdev/base\nWORKDIR /srv\nCOPY page .\nRUN id -un > who\nUSER ann\nRUN id -un > /tmp/who"
    template = new().from_dockerfile(text)
    build(template.set_start_cmd("python3 -m http.server 8000", e2b.wait_for_url("localhost:8000")), "docker_file")
    same(run_in("docker_file", "curl -s localhost:8000/who localhost:8000/page; id -un"), "root\nservedann\n")


def cache():
    write({"file": "x"})

    def stamps(middle=lambda template: template, **options):
        template = new().from_base_image().copy("file", "file").run_cmd("date +%N > first")
        lines = build(middle(template).run_cmd("date +%N > second"), "cache", **options)
        return run_in("cache", "cat first second").split(), lines

    (first, second), _ = stamps()
    again, lines = stamps()
    same(again, [first, second])
    assert any("Skipping upload" in line for line in lines), lines
    forced, _ = stamps(lambda template: template.skip_cache())
    same([forced[0] == first, forced[1] == second], [True, False])
    assert stamps(skip_cache=True)[0][0] != first


def failure():
    template = new().from_base_image().set_envs({"A": "a"}).run_cmd("true")
    template = template.run_cmd("echo why; exit 17")
    try:
        build(template.run_cmd("true"), "failure")
    except e2b.BuildException as error:
        assert "17" in str(error) and "why" in str(error), error
        assert "exit 17" in traceback.extract_tb(error.__traceback__)[-1].line
    else:
        raise AssertionError("the build has succeeded")
    same(e2b.Template.exists("failure"), False)


def tags():
    build(new().from_base_image().run_cmd("echo 1 > v"), "tagged:v1", tags=["default"], cpu_count=2, memory_mb=300)
    build(new().from_template("tagged:v1").run_cmd("echo 2 >> v"), "tagged:v2")
    e2b.Template.assign_tags("tagged:v2", ["live", "old"])
    e2b.Template.remove_tags("tagged", "old")
    same(sorted(tag.tag for tag in e2b.Template.get_tags("tagged")), ["default", "live", "v1", "v2"])
    same([run_in("tagged", "cat v"), run_in("tagged:live", "cat v")], ["1\n", "1\n2\n"])
    with Sandbox.create("tagged:live") as sandbox:
        same([sandbox.get_info().cpu_count, sandbox.get_info().memory_mb], [2, 300])

    assert "tagged" in [template.template_id for template in e2b.Template.list().next_items()]
    same(e2b.Template.get_info("tagged").names, ["tagged"])
    same([e2b.Template.delete("tagged"), e2b.Template.exists("tagged")], [True, False])


def build_ids():
    template = new().from_base_image().run_cmd("date +%N > stamp")
    named = e2b.Template.build(template, "ids:named", skip_cache=True).build_id
    ids = [e2b.Template.build(template, "ids", skip_cache=number < 2).build_id for number in range(11)]
    same({tag.tag: tag.build_id for tag in e2b.Template.get_tags("ids")}, {"named": named, "default": ids[-1]})
    same([e2b.Template.exists(f"ids:{one}") for one in (named, ids[0], ids[1])], [True, False, True])
    assert run_in(f"ids:{named}", "cat stamp") != run_in(f"ids:{ids[1]}", "cat stamp")


def background():
    started = e2b.Template.build_in_background(new().from_base_image().run_cmd("sleep 1; echo late"), "background")
    same(e2b.Template.exists("background"), False)
    while (status := e2b.Template.get_build_status(started)).status.value == "building":
        time.sleep(0.1)
    same(status.status.value, "ready")
    assert "late" in [entry.message for entry in status.log_entries]


def same_names():
    build(new().from_base_image(), "twin")
    with Sandbox.create() as sandbox:
        sandbox.create_snapshot(name="twin")
    try:
        Sandbox.delete_snapshot("twin")
    except e2b.SandboxException as error:
        assert "names a snapshot and a template" in str(error), error
    else:
        raise AssertionError("one of the two was deleted")


def log_order():
    def messages(direction):
        url = f"{os.environ['E2B_API_URL']}/v2/sandboxes/{sandbox.sandbox_id}/logs?direction={direction}"
        with urllib.request.urlopen(urllib.request.Request(url, headers={"X-API-Key": os.environ["E2B_API_KEY"]})) as r:
            return [entry["message"] for entry in json.load(r)["logs"]]

    with Sandbox.create() as sandbox:
        sandbox.commands.run("true")
        while len(messages("forward")) < 2:
            time.sleep(0.1)
        same([messages("forward")[0], messages("backward")[-1]], ["created from base"] * 2)


def metrics():
    with Sandbox.create() as sandbox:
        sandbox.commands.run("head -c 20M /dev/zero > big; while :; do :; done", background=True, timeout=0)
        # A sample can be taken before the command has written its file.
        while not (busy := [s for s in sandbox.get_metrics() if s.cpu_used_pct > 10 and s.disk_used >= 20 << 20]):
            time.sleep(0.2)
        last = busy[-1]
        assert last.disk_used < last.disk_total and 0 < last.mem_used <= last.mem_total == 512 << 20, last


globals()[sys.argv[1]]()
