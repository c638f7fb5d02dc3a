"""A model among threads, forks, quotas and full disks. Whatever counts threads has a process of its own."""

import errno
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from tvm import relax, te, tirx
from tvm.relax import op as R

import apollo_tvm
from apollo_tvm.runtime.host import runtime
from relay_passes.scopes import function_scope, one_at_a_time
from tests.helpers import assert_close, normal, onnx_text, relax_module
from tests.interface.test_standalone import in_new_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
WEIGHT = normal(1024, 1100) / 32
START = """
import os, psutil, threading, time
x, me = np.ones((64, 1024), np.float32), psutil.Process()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    module = relax_module(lambda _, x: R.matmul(x, relax.const(WEIGHT)), (tirx.Var("n", "int64"), 1024))
    apollo_tvm.compile(module).save((path := tmp_path_factory.mktemp("served")) / "model")
    return path


def assert_right(model):
    assert_close(model(x := normal(5, 1024)), x.astype(float) @ WEIGHT)


def test_one_pool_serves_all_threads_and_models_and_sleeps(folder):
    code = """
models = [apollo_tvm.load("model", threads=n, mapped=False) for n in (1, 4, 3)]
before, added = me.num_threads(), []
for model in models:
    model(x)
    added.append(me.num_threads() - before)
callers = [threading.Thread(target=model, args=(x,)) for model in models * 8]
for step in ("start", "join"):
    for caller in callers:
        getattr(caller, step)()
time.sleep(0.5)
states = [psutil.Process(each.id).status() for each in me.threads() if each.id != me.pid]
print(added, me.num_threads() - before, set(states))
"""
    assert in_new_process(folder, START + code) == "[0, 3, 3] 3 {'sleeping'}\n"


def test_children_that_are_forked_amid_calls_answer(folder):
    code = """
model, done = apollo_tvm.load("model", threads=2), threading.Event()
want = model(x)
def serve():
    while not done.is_set():
        model(x)
threading.Thread(target=serve).start()
for _ in range(8):
    if not (child := os.fork()):
        __import__("signal").alarm(20)
        os._exit(not np.array_equal(model(x), want))
    print(os.waitpid(child, 0)[1], end="", flush=True)
done.set()
"""
    assert in_new_process(folder, START + code) == "0" * 8


def test_a_model_is_pickled_whole(folder):
    assert_right(pickle.loads(pickle.dumps(apollo_tvm.load(folder / "model"))))


def test_memory_goes_with_the_model(folder):
    code = """
model = apollo_tvm.load("model")
model(x)
before = me.memory_info().rss
model(np.zeros((30000, 1024), np.float32))
del model
print(me.memory_info().rss - before < 20e6)
"""
    assert in_new_process(folder, START + code) == "True\n"


def test_weights_outlive_the_file_in_parent_and_child(folder, tmp_path):
    shutil.copy(folder / "model", tmp_path / "model")
    code = """
model, child = apollo_tvm.load("model"), os.fork()
want = model(x)
open("model", "wb").close()
child and os.waitpid(child, 0)
print(os.getcwd() in open("/proc/self/maps").read(), np.array_equal(model(x), want), flush=True)
"""
    assert in_new_process(tmp_path, START + code).split() == ["False", "True", "False", "True"]


def test_separate_loads_share_one_copy_but_only_of_equal_files(folder, tmp_path):
    inodes = "{line.split()[4] for line in open('/proc/self/maps') if 'memfd:apollo-tvm.' in line}"
    code = f"model = apollo_tvm.load('model')\nprint(*{inodes}, model(x)[0, 0])"
    kept = apollo_tvm.load(folder / "model")
    module = relax_module(lambda _, x: R.matmul(x, relax.const(-WEIGHT)), (tirx.Var("n", "int64"), 1024))
    apollo_tvm.compile(module).save(tmp_path / "model")
    (same, answer), (other, negated) = (
        in_new_process(each, START + code).split() for each in (folder, tmp_path)
    )
    assert same in eval(inodes) and other not in eval(inodes)
    assert float(answer) == pytest.approx(-float(negated))
    assert_right(kept)


def test_loading_writes_to_no_folder_and_starts_no_program(folder):
    code = """
def watch(event, arguments):
    writes = event == "open" and isinstance(arguments[0], str) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    assert not writes and event not in ("subprocess.Popen", "os.mkdir"), (event, arguments)
sys.dont_write_bytecode = True
sys.addaudithook(watch)
print(apollo_tvm.load("model")(x).shape)
"""
    assert in_new_process(folder, START + code) == "(64, 1100)\n"


def test_interrupted_calls_do_not_hold_up_a_fork(folder):
    code = """
import signal
model = apollo_tvm.load("model")
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in np.random.default_rng(0).uniform(1e-5, 2e-4, 200):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            model(x[:0])
    except KeyboardInterrupt:
        pass
signal.signal(signal.SIGALRM, signal.SIG_DFL)
signal.alarm(8)  # a fork that took a call to be running would wait for 10 s
print(os.waitpid(os.fork() or os._exit(0), 0)[1])
"""
    assert in_new_process(folder, START + code) == "0\n"


def test_results_are_the_same_bits_while_a_core_lags(folder):
    """Eight threads on one CPU make the pool cut its shares into chunks."""
    code = """
x = np.random.default_rng(0).normal(size=(301, 1024)).astype("f")
want = apollo_tvm.load("model", threads=1)(x)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
model = apollo_tvm.load("model", threads=8)
print(all(np.array_equal(model(x), want) for _ in range(40)))
"""
    assert in_new_process(folder, START + code) == "True\n"


def test_a_changed_weight_is_refused_when_mapped(folder, tmp_path):
    content = bytearray((folder / "model").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(apollo_tvm.ModelError, match="damaged"):
        apollo_tvm.load(tmp_path / "model", mapped=True)


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/hidden", {"cpu.max": "50000 100000"}, 1),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 2**31 - 1),
        ("3:cpuset:/a\n2:cpu:/", {"cpu/a/cpu.cfs_quota_us": "1", "cpu/a/cpu.cfs_period_us": "1"}, 2**31 - 1),
    ],
)
def test_a_containers_quota_bounds_the_threads(own, files, cores, tmp_path):
    for name, text in (
        {f"sys/fs/cgroup/{name}": files[name] for name in files} | {"proc/self/cgroup": own}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert runtime().apollo_quota(bytes(tmp_path)) == cores


def test_threads_follow_the_usable_cores(folder):
    code = "from apollo_tvm.runtime.threads import thread_count\nos.environ.pop('TVM_NUM_THREADS', 0)\n"
    code += "os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])\nprint(thread_count(None))"
    assert in_new_process(folder, START + code) == "1\n"


def test_compiling_in_threads_leaves_the_process_as_it_was():
    def build(length):
        return apollo_tvm.compile(onnx_text(f"(float[{length}] x) => (float[] y)", "y = Softmax(x)"))

    build(1)
    before = sys.stdout, list(warnings.filters)
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(build, range(2, 8)))) == 6
    assert (sys.stdout, warnings.filters) == before


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Softmax(x)", (2**40, 0)),
        ("t = Transpose(x)  y = Exp(t)", (0, 2**40)),
        ("y = ReduceSum<keepdims = 0>(x)", ()),
        ("a = Constant<value_int = 1>()  y = CumSum(x, a)", (2**40, 0)),
        ("a = Constant<value_ints = [0]>()  y = ReduceMax(x, a)", (1, 0)),
    ],
)
def test_a_vast_empty_input_returns(body, shape, tmp_path):
    apollo_tvm.compile(onnx_text("(float[n, m] x) => (float[] y)", body)).save(tmp_path / "model")
    code = "import signal; signal.alarm(20); print(apollo_tvm.load('model')(np.zeros((2**40, 0), 'f')).shape)"
    assert in_new_process(tmp_path, code) == f"{shape}\n"


def test_a_full_temporary_folder_is_named():
    with (
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=4096)),
        pytest.raises(OSError, match="temporary folder .* is full") as raised,
    ):
        apollo_tvm.compile(onnx_text("(float[3] x) => (float[] y)", "y = Exp(x)"))
    assert raised.value.errno == errno.ENOSPC


@pytest.mark.parametrize("write", ["save('copy')", "export('.')"])
def test_a_killed_save_or_export_leaves_nothing(folder, tmp_path, write):
    code = f"""import os, apollo_tvm
os.fsync = lambda _: os.kill(os.getpid(), 9)
apollo_tvm.load({str(folder / "model")!r}).{write}"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_the_load_test_passes_in_small():
    script = Path(__file__).parents[2] / "scripts/load_test.py"
    command = [sys.executable, script, "--requests", "1500", "--quiet-seconds", "0.3", "--engines", "apollo"]
    assert "1500 requests" in subprocess.check_output(command, text=True)


def test_two_threads_never_have_relax_functions_open_at_once():
    def depth(_):
        with function_scope(builder := relax.BlockBuilder(), "main", []):
            time.sleep(0.02)
            builder.emit_func_output(relax.prim_value(0))
            return len(relax.BlockBuilder._stack)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(depth, range(3))) == [1, 1, 1]


def test_a_compile_waits_for_the_operator_that_another_thread_is_making():
    module, inside = relax_module(lambda _, x: R.add(x, x), (3,)), threading.Event()

    @one_at_a_time()
    @te.tag_scope("slow")
    def make():
        inside.set()
        time.sleep(0.5)
        te.compute((1,), lambda i: i)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(make)
        inside.wait()
        assert_close(apollo_tvm.compile(module)(x := normal(3)), 2 * x)


def test_a_child_that_is_forked_amid_a_compile_can_compile(tmp_path):
    code = """
import onnx.parser, tvm
from relay_passes.scopes import one_at_a_time
def stay():
    with one_at_a_time(), tvm.te.tag_scope("slow"):
        inside.set()
        time.sleep(60)
inside, build = threading.Event(), apollo_tvm.compile
threading.Thread(target=stay, daemon=True).start()
inside.wait()
if not (child := os.fork()):
    __import__("signal").alarm(40)
    graph = '<ir_version: 9, opset_import: ["" : 18]> g (float[n, m] x) => (float[n, m] y) {y = Neg(x)}'
    os._exit(not np.array_equal(build(onnx.parser.parse_model(graph), measure=False)(x), -x))
print(os.waitpid(child, 0)[1])
"""
    assert in_new_process(tmp_path, START + code) == "0\n"
