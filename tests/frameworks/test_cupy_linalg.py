"""What CuPy refuses under capture, and the cache captures all the same."""

import subprocess
import threading

import numpy as np
import pytest
from support import gpu_library, replays, run_python

import cuda_graphkit as gk

cupy = gpu_library("cupy")
import cupy_cg  # noqa: E402
from cupy_backends.cuda.libs import cublas  # noqa: E402
from cupyx.scipy import ndimage, sparse  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")

PRODUCTS = {
    "@": lambda a, b: a @ b,
    "dot": lambda a, b: cupy.dot(a, b),
    "method": lambda a, b: a.dot(b),
    "matmul": lambda a, b: cupy.matmul(a, b),
    "out": lambda a, b: cupy.matmul(
        a, b, out=cupy.empty((*a.shape[:-1], *b.shape[1:]), (a + 0 * b.sum()).dtype)
    ),
}
OPERANDS = [
    lambda r: (r(5, 7), r(7, 3)),
    lambda r: (r(7, 5).T, r(3, 7).T),
    lambda r: (r(10, 14)[::2, ::-2], r(7)),
    lambda r: (r(7), r(7, 3)),
    lambda r: (r(7), r(7)),
    lambda r: (r(5, 1), r(1, 3)),
    lambda r: (r(1, 7), r(7, 1)),
    lambda r: (r(300, 200), r(200).real.astype("f")),
]


def replays_like_eager(function, make, tolerance=0):
    cached, args = gk.graphed(function), make()
    for _ in range(7):
        if sum(each.nbytes for each in args) < 1 << 20:  # Larger arrays would not be copied in.
            args = make()
        found, wanted = cached(*args), function(*args)
        assert (found.shape, found.dtype, found.strides) == (wanted.shape, wanted.dtype, wanted.strides)
        cupy.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)
    assert replays(cached) >= 2, cached.explain()


@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize("name", PRODUCTS)
def test_dense_products(name, dtype):
    def random(*shape):
        return (cupy.random.rand(*shape) * (1 + 2j if dtype.isupper() else 1)).astype(dtype)

    for operands in OPERANDS:
        replays_like_eager(PRODUCTS[name], lambda each=operands: each(random))


CONTRACTIONS = {
    "einsum": (lambda a, b: cupy.einsum("bij,bkj->bik", a, b), (6, 5, 7), (6, 3, 7)),
    "tensordot": (lambda a, b: cupy.tensordot(a, b, ((0, 2), (1, 0))), (6, 5, 7), (7, 6, 3)),
    "batched": (lambda a, b: a @ b, (6, 5, 7), (6, 7, 3)),
    "broadcast": (lambda a, b: a @ b, (2, 1, 5, 7), (3, 7, 4)),
    "a column": (lambda a, b: a @ b, (256, 256), (256, 1)),
    "a long sum": (lambda a, b: a @ b, (24, 100_000), (100_000, 16)),
    "a transpose": (lambda a, b: cupy.asfortranarray(a) + b, (30, 20), (20,)),
}


@pytest.mark.parametrize("dtype", "efdF")
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_other_contractions(name, dtype):
    function, *shapes = CONTRACTIONS[name]
    replays_like_eager(function, lambda: [(cupy.random.rand(*each) - 0.5).astype(dtype) for each in shapes])


@pytest.mark.parametrize(
    "solve",
    [
        lambda a: cupy.linalg.solve(a, a[0] + 1),
        lambda a: cupy.linalg.inv(a),
        lambda a: cupy.linalg.cholesky(a),
        lambda a: cupy.linalg.eigh(a)[1],
        lambda a: np.linalg.svd(a)[1],
    ],
)
def test_a_solver_is_an_eager_step(solve):
    replays_like_eager(lambda x: solve(x @ x.T + cupy.eye(8)) * 2, lambda: (cupy.random.rand(8, 8),))


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize(("layout", "shape"), [("csr", (40,)), ("csc", (40,)), ("csr", (40, 3))])
def test_sparse_products(layout, shape, dtype):
    matrix = sparse.random(30, 40, 0.2, layout, dtype)

    def make():
        matrix.data *= 1.5
        return (cupy.random.rand(*shape, dtype=dtype),)

    replays_like_eager(lambda x: matrix @ x, make, 100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ndimage.gaussian_filter(x, 1.5),
        lambda x: ndimage.sobel(x),
        lambda x: ndimage.laplace(x),
        lambda x: x[:2, :2] + cupy.array([[1, 2], [3, 4]], "f").__iadd__(x[0, 0]),
    ],
)
def test_small_constants(function):
    replays_like_eager(function, lambda: (cupy.random.rand(32, 32, dtype="f"),), 0)


def test_a_constant_follows_what_it_is_made_from():
    weights, table, x = [1.0, 2.0], np.ones(2), cupy.ones(2)
    cached = gk.graphed(lambda x: x * cupy.asarray(weights) * cupy.asarray(table * 2))
    for weights[0], table[1] in [(1.0, 1)] * 5 + [(3.0, 1)] * 5 + [(3.0, 4)] * 5:
        cupy.get_default_memory_pool().free_all_blocks()
        assert cached(x).tolist() == [2 * weights[0], 4 * table[1]]
    assert replays(cached) >= 4


def test_cupy_is_left_as_it_was_and_other_threads_are_not_diverted():
    def functions():
        return cublas.gemmEx, cupy.ndarray.get, cupy.ndarray.__getitem__, cupy.linalg.solve, cupy.asarray

    a, before, seen = cupy.ones((4, 4)), functions(), []

    def elsewhere():
        with cupy.cuda.Stream(non_blocking=True):
            (a @ a).tolist()  # a thread's first product sets cuBLAS up, which would break any capture
            is_ready.set()
            asked.wait()
            seen.append((a @ a)[0].tolist())
            answered.set()
            is_over.wait()  # and so would cuBLAS's end with the thread

    def step(a):
        if cupy.cuda.get_current_stream().is_capturing():
            asked.set()
            answered.wait()
        return a @ a

    is_ready, asked, answered, is_over = (threading.Event() for _ in range(4))
    (thread := threading.Thread(target=elsewhere, daemon=True)).start()
    is_ready.wait()
    cached = gk.graphed(step, guard=False, ignore=[asked, answered])
    found = [cached(a)[0].tolist() for _ in range(4)]
    is_over.set()
    thread.join()
    assert found == seen * 4 == [[4] * 4] * 4 and replays(cached), cached.explain()
    assert functions() == before and (a @ a)[0].tolist() == [4] * 4


@pytest.mark.parametrize("is_dense", [False, True])
def test_the_solver_of_the_examples(is_dense):
    matrix, target, step = cupy_cg.laplacian(512), cupy.random.rand(512), gk.graphed(cupy_cg.iterate)
    matrix = matrix.toarray() if is_dense else matrix
    (found, count), (wanted, eager_count) = (
        cupy_cg.solve(matrix, target, each) for each in (step, cupy_cg.iterate)
    )
    cupy.testing.assert_allclose(found, wanted, atol=1e-6)
    assert abs(count - eager_count) <= 2 and replays(step) >= count - 4


def test_another_release_of_cublas_in_the_process_is_left_alone(tmp_path):
    other = tmp_path / f"libcublas.so.{25 - cupy.cuda.runtime.runtimeGetVersion() // 1000}"  # 12 for 13
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{other.name}", "-o", other, "-xc", "-"]
    subprocess.run(command, input="int cublasSetStream_v2(void) { return 1; }", text=True, check=True)
    code = """
    import ctypes, sys, cupy, cuda_graphkit as gk
    a = cupy.ones((4, 4), "f")
    a @ a
    ctypes.CDLL(sys.argv[1])
    if pathfinder := sys.modules.get("cuda.pathfinder"):
        pathfinder.load_nvidia_dynamic_lib.cache_clear()
    square = gk.graphed(lambda a: a @ a, strict=True)
    print([square(a).sum().item() for _ in range(4)], square.stats.checked_replays)
    """
    done = run_python(other, code=code)
    assert done.stdout == "[64.0, 64.0, 64.0, 64.0] 2\n", done.stderr
