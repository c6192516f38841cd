"""Runs a Python project's installer, as root in a build's sandbox, into the virtual environment that runs this script.

If a package has to be compiled, this installs a compiler for that time only. The script has to run on Python 3.8 too.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The shared layer puts uv here. A template of the user's own has none.
SHARED_UV = Path("/opt/hearth/bin/uv")
# A build keeps nothing in /tmp.
SCRATCH = Path("/tmp/.hearth/python")
UV_CACHE = SCRATCH / "cache/uv"
# This plugin sends Poetry's requests for the public index to a mirror, and leaves the lock file valid.
POETRY_MIRROR_PLUGIN = "poetry-plugin-pypi-mirror==0.6.5"
# Later releases of Pipenv hash a Pipfile in another way if it has a name such as `Flask`.
EARLIER_PIPENV = "pipenv==2025.0.4"

# pip's variables, with uv's names for them.
UV_NAMES = {
    "PIP_INDEX_URL": "UV_DEFAULT_INDEX",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_TRUSTED_HOST": "UV_INSECURE_HOST",
}
# These do not change what pip installs.
HARMLESS_PIP_VARIABLES = {
    "PIP_BREAK_SYSTEM_PACKAGES",
    "PIP_CERT",
    "PIP_DISABLE_PIP_VERSION_CHECK",
    "PIP_NO_CACHE_DIR",
    "PIP_PROGRESS_BAR",
    "PIP_ROOT_USER_ACTION",
}

# A failed install whose output matches this lacks a compiler or a library's headers.
NEEDS_COMPILER = re.compile(r"\b(gcc|cc|compiler|pg_config|pkg-config)\b|[gc]\+\+|\.h: No such file", re.IGNORECASE)
COMPILER_PACKAGES = {"g++", "make", "pkg-config", "python3-dev"}
# The Debian package that has a library's headers, by the words with which a failed build asks for it.
HEADER_PACKAGES = {
    r"pg_config|libpq": "libpq-dev",
    r"mysql|mariadb": "default-libmysqlclient-dev",
    r"ffi\.h": "libffi-dev",
    r"openssl/": "libssl-dev",
    r"libxml|libxslt": "libxslt1-dev",
    r"jpeg": "libjpeg-dev",
    r"zlib": "zlib1g-dev",
    r"cairo": "libcairo2-dev",
    r"l(dap|ber)\.h": "libldap2-dev",
    r"sasl\.h": "libsasl2-dev",
}
KEPT_OUTPUT_CHARS = 200_000
MAX_COMPILERS = 4


class Outcome(NamedTuple):
    status: int
    output: str

    def needs_compiler(self) -> bool:
        return self.status != 0 and NEEDS_COMPILER.search(self.output) is not None


def run(command: list[str], variables: dict[str, str] | None = None) -> Outcome:
    """Runs a command whose output goes to the log, and also returns the end of that output."""
    environment = {**(variables or {}), **os.environ}
    output = ""
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as process:
        for line in process.stdout or ():
            print(line, end="")
            output = (output + line)[-KEPT_OUTPUT_CHARS:]
    return Outcome(process.returncode, output)


def run_or_exit(command: list[str], variables: dict[str, str] | None = None) -> None:
    status = run(command, variables).status
    if status != 0:
        sys.exit(status)


def indexes_for_uv() -> dict[str, str]:
    """Returns the variables with which uv looks for packages where pip would."""
    return {uv_name: os.environ[name] for name, uv_name in UV_NAMES.items() if name in os.environ}


def has_own_uv_index() -> bool:
    """Returns whether the project names an index for uv. Packages from any other could be strangers' namesakes."""
    settings = "".join(path.read_text(errors="replace") for path in Path().glob("*.toml"))
    is_in_file = re.search(r"^\s*(\[\[(tool\.uv\.)?index\]\]|index(-url)?\s*=)", settings, re.MULTILINE)
    return is_in_file is not None or any(name.startswith("UV_") and "INDEX" in name for name in os.environ)


def install_tool(package: str, folder: Path, program: str) -> str:
    """Installs an installer apart from the project's packages, and returns its program's path."""
    if package == "uv" and SHARED_UV.exists():
        return str(SHARED_UV)
    # The function has this folder on PATH. The folder `bin` would also put another Python there.
    link = folder / "path" / program
    if link.exists():
        return str(link)

    packages = [package]
    if program == "poetry" and "PIP_INDEX_URL" in os.environ:
        packages.append(POETRY_MIRROR_PLUGIN)

    python = str(folder / "bin/python")
    if SHARED_UV.exists():
        # The installer may need a newer Python than the project has.
        run_or_exit([str(SHARED_UV), "venv", "-q", "--no-config", "--no-project", "--python=>=3.10", str(folder)])
        install = [str(SHARED_UV), "pip", "install", "-q", "--no-config", f"--python={python}"]
        run_or_exit([*install, *packages], indexes_for_uv())
    else:
        run_or_exit([sys.executable, "-m", "venv", str(folder)])
        run_or_exit([python, "-m", "pip", "install", "-q", *packages])
    link.parent.mkdir()
    link.symlink_to(folder / "bin" / program)
    return str(link)


def run_pip(command: list[str]) -> Outcome:
    """Runs `pip …`, or `uv pip …` if that was asked for and gives the same result."""
    arguments = command[command.index("pip") + 1 :]
    pip_variables = {name for name in os.environ if name.startswith("PIP_")}
    uv_knows_the_settings = pip_variables <= {*UV_NAMES, *HARMLESS_PIP_VARIABLES}
    if command[0] == "uv" and uv_knows_the_settings and SHARED_UV.exists():
        uv = [str(SHARED_UV), "--no-config", "pip"]
        # pip takes the newest version from any index, where uv would stop at the first that has the package.
        as_pip_does = {"UV_INDEX_STRATEGY": "unsafe-best-match"} if "PIP_EXTRA_INDEX_URL" in os.environ else {}
        outcome = run([*uv, *arguments], {**indexes_for_uv(), **as_pip_does})
        if outcome.status == 0 or outcome.needs_compiler() or has_own_uv_index():
            return outcome
        print("uv is stricter than pip, so pip tries too")
    return run([sys.executable, "-m", "pip", *arguments])


def variables_for(program: str) -> dict[str, str]:
    """Returns the settings of an installer that reads a lock file."""
    if program == "uv":
        # uv would call a lock file stale if it were told of another index than the one that the file names.
        is_locked = {"--locked", "--frozen"} & set(sys.argv)
        indexes = {} if is_locked or has_own_uv_index() else indexes_for_uv()
        return {**indexes, "UV_PYTHON": sys.executable}

    variables = {"PIPENV_VERBOSITY": "-1", "POETRY_KEYRING_ENABLED": "false", "XDG_CACHE_HOME": str(SCRATCH / "cache")}
    mirror = os.environ.get("PIP_INDEX_URL")
    return {**variables, "PIPENV_PYPI_MIRROR": mirror, "POETRY_PYPI_MIRROR_URL": mirror} if mirror else variables


def lines_of(command: list[str]) -> list[str]:
    return subprocess.run(command, capture_output=True, errors="replace").stdout.splitlines()


def system_packages() -> set[str]:
    return set(lines_of(["dpkg-query", "--show", "--showformat=${Package}\n"]))


def packages_of_linked_libraries() -> set[str]:
    """Returns the Debian packages with the libraries that the compiled modules need."""
    modules = [str(path) for root in (sys.prefix, "/app") for path in Path(root).rglob("*.so")]
    libraries = set(re.findall(r"=> /(?:usr/)?(lib/\S+)", "\n".join(lines_of(["ldd", *modules]))))
    owners = lines_of(["dpkg-query", "--search", *(f"*/{library}" for library in libraries)])
    return {line.split(":")[0] for line in owners}


def remove_compiler(packages_before: set[str]) -> None:
    print("removing the compiler")
    added = system_packages() - packages_before
    if not added:
        return
    run_or_exit(["apt-mark", "-qq", "auto", *added])
    needed = added & packages_of_linked_libraries()
    if needed:
        run_or_exit(["apt-mark", "-qq", "manual", *needed])
    only_dependencies = [f"-oAPT::AutoRemove::{kind}Important=false" for kind in ("Recommends", "Suggests")]
    subprocess.run(["apt-get", "autopurge", "-qqy", *only_dependencies], stdout=subprocess.DEVNULL, check=True)
    run_or_exit(["sh", "-c", "apt-get clean && rm -rf /var/lib/apt/lists/*"])


def uncompiled_modules() -> Iterator[str]:
    for folder, subfolders, files in os.walk(sysconfig.get_path("purelib")):
        # Packages' own tests can be half of their code, and a function does not import them.
        if "tests" in subfolders:
            subfolders.remove("tests")
        if "__pycache__" in subfolders:
            subfolders.remove("__pycache__")
            compiled = {name.split(".")[0] for name in os.listdir(f"{folder}/__pycache__")}
        else:
            compiled = set()
        yield from (f"{folder}/{name}" for name in files if name.endswith(".py") and name[:-3] not in compiled)


def compile_modules() -> None:
    """Compiles the installed modules, which a function cannot do for itself, because it cannot write to them."""
    modules = list(uncompiled_modules())
    count = min(len(modules), os.cpu_count() or 1, MAX_COMPILERS)
    # compileall's own pool of processes is no quicker under gVisor than a single process.
    command = [sys.executable, "-I", "-W", "ignore", "-m", "compileall", "-qq", "-i", "-"]
    compilers = [subprocess.Popen(command, stdin=subprocess.PIPE) for _ in range(count)]
    for index, compiler in enumerate(compilers):
        assert compiler.stdin
        compiler.stdin.write(os.fsencode("\n".join(modules[index::count])))
        compiler.stdin.close()
    # A module that does not compile fails only if it is imported, as after an install by pip.
    for compiler in compilers:
        compiler.wait()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--installer", help="the installer's own package, such as poetry==2.5.4")
    parser.add_argument("--installer-folder", type=Path, help="where to install that package")
    parser.add_argument("--unless-importable", help="do nothing if this module is installed")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the installer's command line")
    return parser.parse_args()


def install_packages(arguments: argparse.Namespace) -> int:
    """Runs the installer, with a compiler if it turns out to need one. Returns its exit status."""
    command = arguments.command
    is_pip = arguments.installer == "pip"
    tool = None if is_pip else install_tool(arguments.installer, arguments.installer_folder, command[0])

    def install() -> Outcome:
        return run([tool, *command[1:]], variables_for(command[0])) if tool else run_pip(command)

    outcome = install()
    if outcome.status != 0 and command[0] == "pipenv" and "Aborting deploy" in outcome.output:
        print("an earlier Pipenv may have written the lock file, so that checks it too")
        tool = install_tool(EARLIER_PIPENV, SCRATCH / "earlier-pipenv", "pipenv")
        outcome = install()
    if not outcome.needs_compiler() or not shutil.which("apt-get"):
        return outcome.status

    packages_before = system_packages()
    requested: set[str] = set()
    run_or_exit(["apt-get", "update", "-qq"])
    # Each attempt may get further, and then ask for other headers.
    while outcome.needs_compiler():
        headers = {name for words, name in HEADER_PACKAGES.items() if re.search(words, outcome.output)}
        missing = sorted((COMPILER_PACKAGES | headers) - requested)
        if not missing:
            break
        print("a package has to be compiled, so this installs", *missing)
        apt = ["apt-get", "install", "-qqy", "--no-install-recommends", *missing]
        subprocess.run(apt, stdout=subprocess.DEVNULL, check=True)
        requested.update(missing)
        outcome = install()

    if outcome.status == 0:
        remove_compiler(packages_before)
    return outcome.status


def main() -> int:
    arguments = parse_arguments()
    if arguments.unless_importable and importlib.util.find_spec(arguments.unless_importable):
        return 0

    os.environ.update(
        VIRTUAL_ENV=sys.prefix,
        UV_PROJECT_ENVIRONMENT=sys.prefix,
        UV_CACHE_DIR=str(UV_CACHE),
        UV_LINK_MODE="hardlink",
        UV_NO_PROGRESS="1",
        UV_PYTHON_DOWNLOADS="never",
    )
    status = install_packages(arguments)
    # The installed files are hard links into the cache, and a layer cannot hold a link to a file in /tmp.
    shutil.rmtree(UV_CACHE, ignore_errors=True)
    if status == 0 and arguments.command[0] == "uv":
        compile_modules()
    return status


if __name__ == "__main__":
    sys.exit(main())
