"""Changes files at random, or describes them.

With a seed as its argument, it makes 40 changes in the working folder and in /tmp.
Without one, it prints everything in the working folder that must survive.
"""

import contextlib
import hashlib
import mmap
import os
import random
import shutil
import stat
import sys

NAMES = ["a", "b", "c", "d\n", "\udcff"]


def paths():
    found = []
    for folder, subfolders, files in os.walk("."):
        found += [os.path.join(folder, name) for name in subfolders + files]
    return sorted(found)


def any_path():
    return random.choice(paths() or ["a"])


def any_file():
    return random.choice([path for path in paths() if stat.S_ISREG(os.lstat(path).st_mode)] or ["none"])


def folders():
    return [path for path in paths() if stat.S_ISDIR(os.lstat(path).st_mode)]


def new_path():
    return os.path.join(random.choice([".", *folders()]), random.choice(NAMES))


def some_bytes():
    return random.choice([random.randbytes, bytes])(random.choice([0, 1, 4096, 5000, 300_000]))


def create():
    with open(new_path(), "xb") as file:
        file.write(some_bytes())


def overwrite():
    with open(any_file(), "r+b") as file:
        file.seek(random.randrange(20_000))
        file.write(some_bytes())


def store_through_a_mapping():
    with open(any_file(), "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[random.randrange(len(mapping))] ^= 1


def write_through_a_passing_link():
    os.link(any_file(), "/tmp/link")
    with open("/tmp/link", "ab") as file:
        file.write(b"more")
    os.remove("/tmp/link")


def swap():
    one, other = any_path(), any_path()
    os.rename(one, "swap")
    os.rename(other, one)
    os.rename("swap", other)


CHANGES = [
    *[create] * 6,
    *[lambda: os.mkdir(new_path())] * 4,
    overwrite,
    store_through_a_mapping,
    write_through_a_passing_link,
    swap,
    lambda: os.mkfifo(new_path()),
    lambda: os.symlink(random.choice(["/etc", "../..", "a"]), new_path()),
    lambda: os.link(any_file(), new_path()),
    lambda: os.rename(any_path(), new_path()),
    lambda: os.rename(any_path(), f"/tmp/{random.choice(NAMES)}"),
    lambda: os.rename(f"/tmp/{random.choice(NAMES)}", new_path()),
    lambda: os.remove(any_path()),
    lambda: shutil.rmtree(random.choice(folders() or ["none"])),
    lambda: os.truncate(any_file(), random.randrange(10_000)),
    lambda: os.chmod(any_file(), random.choice([0o600, 0o755])),
    lambda: os.utime(any_file(), (1, random.randrange(10**9))),
]


def describe():
    first_names = {}
    for path in paths():
        info = os.lstat(path)
        facts = [ascii(path), oct(info.st_mode), info.st_uid]
        if stat.S_ISREG(info.st_mode):
            with open(path, "rb") as file:
                facts += [hashlib.sha256(file.read()).hexdigest(), info.st_mtime_ns]
            facts.append(ascii(first_names.setdefault(info.st_ino, path)))
        elif stat.S_ISLNK(info.st_mode):
            facts.append(os.readlink(path))
        print(*facts)


if len(sys.argv) > 1:
    random.seed(int(sys.argv[1]))
    for _ in range(40):
        with contextlib.suppress(OSError, ValueError):
            random.choice(CHANGES)()
else:
    describe()
