"""Installs a release of a language from conda-forge. This runs as root, in a build's sandbox.

The arguments are the language's name and the allowed versions, in conda's syntax. rattler, a library for conda
packages, chooses the newest of those versions, and checks each download against the channel's SHA-256 digest.
"""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

RATTLER = "py-rattler==0.30.0"
# A build keeps nothing in /tmp.
SCRATCH = Path("/tmp/.hearth/conda")
# For each language, its package, and the programs that go on PATH. The others would hide the system's own.
LANGUAGES = {
    "Python": ("python", ["python", "python3", "python3.[0-9]", "python3.[0-9][0-9]", "python3-config"]),
    "Node": ("nodejs", ["node", "npm", "npx"]),
    "Go": ("go-nocgo", ["go"]),
    "Rust": ("rust", ["cargo", "rustc", "rustdoc"]),
}
# Go and Rust link with the system's compiler, which finds the system's libraries, and not with conda's.
SYSTEM_COMPILER = ["g++", "git", "libssl-dev", "make", "pkg-config"]
CONDA_COMPILER = ("binutils", "gcc", "kernel-headers", "ld_impl", "libgcc-devel", "libsanitizer", "sysroot")
# Go would otherwise download another release of itself.
GO_SETTINGS = "CC=gcc\nCXX=g++\nCGO_ENABLED=1\nGOTOOLCHAIN=local\n"


def install_rattler() -> None:
    subprocess.run([sys.executable, "-m", "venv", SCRATCH / "venv"], check=True)
    pip = [str(SCRATCH / "venv/bin/pip"), "install", "--quiet", "--no-compile", "--target", str(SCRATCH / "modules")]
    if subprocess.run([*pip, RATTLER]).returncode != 0:
        sys.exit(f"the package index must have {RATTLER}, which installs the language")
    sys.path.insert(0, str(SCRATCH / "modules"))


async def install_package(package: str, versions: str, prefix: Path) -> None:
    import rattler  # type: ignore[import-not-found]
    from rattler.exceptions import SolverError  # type: ignore[import-not-found]

    mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
    channel = f"{mirror.rstrip('/')}/conda-forge" if mirror else "conda-forge"
    try:
        records = await rattler.solve(
            [channel],
            [f"{package} {versions}"],
            gateway=rattler.Gateway(cache_dir=SCRATCH / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
    except SolverError as error:
        sys.exit(f"{error}\nconda-forge does not have every release; ask for a whole series, such as 3.13 or 24")
    if package == "rust":
        records = [record for record in records if not record.name.normalized.startswith(CONDA_COMPILER)]
    await rattler.install(records, target_prefix=prefix, cache_dir=SCRATCH / "packages", show_progress=False)


def put_on_path(program: Path) -> None:
    entry = Path("/usr/local/bin") / program.name
    entry.unlink(missing_ok=True)
    if not program.name.startswith("python"):
        entry.symlink_to(program)
        return
    # A virtual environment looks for the standard library near the path that it was made with. From a link, it would
    # find the system's.
    entry.write_text(f'#!/bin/sh\nexec {program} "$@"\n')
    entry.chmod(0o755)


def install_system_compiler() -> None:
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    install = ["apt-get", "install", "-qqy", "--no-install-recommends", *SYSTEM_COMPILER]
    subprocess.run(install, stdout=subprocess.DEVNULL, check=True)
    subprocess.run("apt-get clean && rm -rf /var/lib/apt/lists/*", shell=True, check=True)


def main(language: str, versions: str) -> None:
    package, programs = LANGUAGES[language]
    prefix = Path("/opt/hearth") / language.lower()
    install_rattler()
    # The template may have another version.
    shutil.rmtree(prefix, ignore_errors=True)
    asyncio.run(install_package(package, versions, prefix))
    # The installed files are hard links to those in the scratch folder, which would keep them out of the layer.
    shutil.rmtree(SCRATCH)
    # These records name the mirror, which is the operator's own business.
    shutil.rmtree(prefix / "conda-meta")

    for pattern in programs:
        for program in (prefix / "bin").glob(pattern):
            put_on_path(program)

    if language == "Node":
        # `npm install --global` then puts programs on PATH.
        (prefix / "lib/node_modules/npm/npmrc").write_text("prefix=/usr/local\n")
    elif language == "Go":
        install_system_compiler()
        settings = prefix / "go/go.env"
        defaults = settings.read_text().splitlines(keepends=True) if settings.exists() else []
        settings.write_text("".join(line for line in defaults if not line.startswith("GOTOOLCHAIN")) + GO_SETTINGS)
    elif language == "Rust":
        install_system_compiler()
        shutil.rmtree(prefix / "share/doc", ignore_errors=True)
    else:
        # conda's linker does not find the system's libraries, which compiled packages need.
        (prefix / "compiler_compat/ld").unlink(missing_ok=True)
        # A function cannot write to this layer, so it would compile each module anew at every start.
        library = next(prefix.glob("lib/python3.*/os.py")).parent
        subprocess.run([prefix / "bin/python3", "-m", "compileall", "-qq", "-x", "/(tests?|idlelib)/", library])


if __name__ == "__main__":
    main(*sys.argv[1:])
