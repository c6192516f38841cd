"""The rules of Python's hook, outside a sandbox. The end-to-end tests show that sandboxes load and call it."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HOOK_FOLDER = Path(__file__).parent.parent / "python"

# It runs a program under the hook. Then it prints an expression in each of two copies, which are made by the C
# library's fork, as that tells Python nothing.
DRIVER = """
import os, sys
folder, findings, program, expression = sys.argv[1:]
sys.path.insert(0, folder)
import _hearth
_hearth.FINDINGS_FILE = findings
_hearth.install()
names = {"__name__": "__main__"}
exec(compile(program, "/app/main.py", "exec"), names)
if os.path.exists(findings):
    sys._hearth_reseed()
    os.rename(findings, findings + ".read")
import ctypes
for _ in range(2):
    if ctypes.PyDLL(None).fork() == 0:
        sys._hearth_reseed()
        print(repr(eval(expression, names)), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""


def run(program, expression="0", *, is_monitored=True):
    """Returns what the hook has reported, and the expression's value in each copy."""
    with tempfile.TemporaryDirectory() as folder:
        findings = Path(folder, "findings")
        if is_monitored:
            findings.touch()
        command = [sys.executable, "-B", "-c", DRIVER, HOOK_FOLDER, findings, program, expression]
        values = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
        return Path(folder, "findings.read").read_text() if is_monitored else "", values


class Reseeding(unittest.TestCase):
    def assert_differs(self, program, expression):
        for is_monitored in (True, False):
            with self.subTest(program, is_monitored=is_monitored):
                first, second = run(program, expression, is_monitored=is_monitored)[1]
                self.assertNotEqual(first, second)

    def assert_keeps_its_sequence(self, program, expression):
        with self.subTest(program):
            plain = subprocess.check_output([sys.executable, "-c", f"{program}\nprint(repr({expression}))"], text=True)
            self.assertEqual(run(program, expression)[1], [plain.strip()] * 2)

    def test_the_module_is_reseeded_also_for_what_was_imported_from_it(self):
        self.assert_differs("from random import random", "random()")

    def test_an_instance_is_reseeded(self):
        self.assert_differs("import random; own = random.Random()", "own.random()")

    def test_a_seed_is_kept(self):
        self.assert_keeps_its_sequence("import random; random.seed(1); random.random()", "random.random()")
        self.assert_keeps_its_sequence("import random; own = random.Random('a')", "own.random()")

    def test_the_clock_is_no_seed(self):
        self.assert_differs("import random, time; random.seed(time.time())", "random.random()")
        self.assert_differs("import numpy.random as r, time; r.seed(int(time.time()))", "r.random()")
        first, second = run("import numpy.random as r, time; own = r.default_rng(time.time_ns())", "own.random()")[1]
        self.assertNotEqual(first, second)

    def test_the_seed_that_tornado_gives_a_worker_is_no_seed(self):
        seeds = "import random; exec('random.seed(1)', {'__name__': 'tornado.process', 'random': random})"
        self.assert_differs(seeds, "random.random()")

    def test_a_state_that_numpy_is_given_is_kept(self):
        given = "import numpy.random as r; r.set_state(r.RandomState(1).get_state())"
        self.assert_keeps_its_sequence(given, "r.random()")
        self.assert_keeps_its_sequence("import numpy.random as r; own = r.PCG64(1).jumped()", "own.random_raw()")

    def test_a_state_that_is_put_back_after_a_seed_is_reseeded(self):
        program = "import random as r; state = r.getstate(); r.seed(1); r.setstate(state)"
        self.assert_differs(program, "r.random()")
        program = "import numpy.random as r; state = r.get_state(); r.seed(1); r.set_state(state)"
        self.assert_differs(program, "r.random()")

    def test_numpys_global_generator_is_reseeded(self):
        self.assert_differs("import numpy.random as r", "r.rand()")
        self.assert_differs("import numpy.random as r; r.seed(1); r.seed()", "r.rand()")

    def test_numpys_other_generators_are_reseeded(self):
        self.assert_differs("import numpy.random as r; own = r.default_rng()", "own.random()")
        self.assert_differs("import numpy.random as r; own = r.RandomState(); own.randn()", "own.randn()")
        self.assert_differs("import gc, numpy.random as r; own = r.default_rng(); gc.freeze()", "own.random()")

    def test_what_numpy_spawns_in_a_copy_differs(self):
        self.assert_differs("import numpy.random as r; own = r.default_rng()", "own.spawn(1)[0].random()")

    def test_numpys_seeds_are_kept(self):
        self.assert_keeps_its_sequence("import numpy.random as r; r.seed(1); r.rand()", "r.rand()")
        self.assert_keeps_its_sequence("import numpy.random as r; own = r.default_rng(1)", "own.random()")
        self.assert_keeps_its_sequence("import numpy.random as r; own = r.RandomState(1); own.randn()", "own.randn()")

    def test_a_wrapped_function_stays_a_plain_one_in_a_class(self):
        program = "import os, random\nclass Own:\n  draw, read = random.random, os.urandom"
        self.assert_differs(program, "(Own().draw(), Own().read(8))")


class Monitoring(unittest.TestCase):
    def test_a_draw_is_reported_with_its_line(self):
        draws = [
            "import uuid\nuuid.uuid4()",
            "import secrets\nsecrets.token_hex()",
            "import ssl\nssl.RAND_bytes(8)",
            "from random import random\nrandom()",
            "import random\nrandom.Random().choice('ab')",
            "import numpy.random as r\nr.rand()",
            "import numpy.random as r\nr.rand()\nr.seed(1)",
            "import numpy.random as r\nr.default_rng().integers(9)",
            "from cryptography.hazmat.primitives.asymmetric import ed25519 as e\ne.Ed25519PrivateKey.generate()",
        ]
        for program in draws:
            with self.subTest(program):
                self.assertEqual(run(program)[0], "draw main.py:2\n")

    def test_a_librarys_draw_is_reported_with_the_line_that_led_to_it(self):
        report = run("import email.utils\nemail.utils.make_msgid(domain='a')")[0]
        self.assertRegex(report, r"^draw .*email/utils.py:\d+, reached from main.py:2\n$")

    def test_a_draw_after_a_seed_is_not_reported(self):
        program = "import random, numpy.random as r; random.seed(1); random.random(); r.seed(1); r.rand()"
        self.assertEqual(run(f"{program}; r.RandomState(1).rand(); r.default_rng(1).random()")[0], "")

    def test_a_seed_that_is_worked_out_from_the_clock_is_reported(self):
        for seed in ("str(time.time())", "datetime.datetime.now().microsecond", "int(time.time() * 1000) % 2**32"):
            with self.subTest(seed):
                self.assertEqual(run(f"import datetime, random, time\nrandom.Random({seed})")[0], "draw main.py:2\n")

    def test_a_constant_seed_beside_a_use_of_the_clock_is_not_reported(self):
        self.assertEqual(run("import random, time; SEED = 42; began = time.time(); random.seed(SEED)")[0], "")

    def test_a_generator_that_is_only_made_is_not_reported(self):
        self.assertEqual(run("import random, numpy.random as r; kept = random.Random(), r.default_rng()")[0], "")

    def test_temporary_names_and_multiprocessings_key_are_not_reported(self):
        self.assertEqual(run("import multiprocessing, tempfile; tempfile.NamedTemporaryFile().close()")[0], "")


if __name__ == "__main__":
    unittest.main()
