import ctypes

import numpy as np
import pytest

import nvrtc_kernels as nk
from tests.compile.test_custom_kernels import SCALE
from tests.support.driver import updated
from tests.support.processes import run_command

RANKS = """
extern "C" __global__ void ranks(int* out, int last) {
  extern __shared__ int words[];
  int rank, size;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  words[last] = 10 * size + rank;
  __syncthreads();
  out[blockIdx.y * gridDim.x + blockIdx.x] = static_cast<volatile int*>(words)[last];
}
"""

TILE = """
#include <cute/arch/copy_sm90_tma.hpp>

extern "C" __global__ void tile(const __grid_constant__ cute::TmaDescriptor map, short* out) {
  __shared__ alignas(1024) short box[8 * 64];
  __shared__ uint64_t landed;
  cute::initialize_barrier(landed);
  asm volatile("fence.proxy.async;");
  cute::set_barrier_transaction_bytes(landed, sizeof(box));
  cute::SM90_TMA_LOAD_2D::copy(&map, &landed, 0x1000000000000000, box, 64, 16);
  cute::wait_barrier(landed, 0);
  for (int i = 0; i < 8 * 64; ++i) out[i] = box[i];
}
"""


@pytest.mark.parametrize("target", [None, "compute_75"])
def test_arrays_of_each_library_and_scalars(torch, cupy, target):
    kernel = nk.compile(SCALE, "scale<float>", target=target)
    for x in (torch.arange(8.0).cuda(), cupy.arange(8, dtype="f4"), np.arange(8, dtype="f4")):
        launch = nk.bind(kernel, x, np.float32(2), ctypes.c_int(6), grid=1, block=32)
        assert (launch(), launch()) == (None, None)
        assert x.tolist() == [0, 4, 8, 12, 16, 20, 6, 7]


def test_structs_null_pointers_and_aliases():
    class Pair(ctypes.Structure):
        _fields_ = (("small", ctypes.c_short), ("large", ctypes.c_double))

    source = """
        struct Pair { short small; double large; };
        __global__ void add(double* out, const double* same, Pair pair, const int* absent) {
          out[0] = pair.small + pair.large + (absent ? 100 : 0) + (out == same);
        }
    """
    record = np.array((3, 0.5), np.dtype([("small", "i2"), ("large", "f8")], align=True))[()]
    for pair in (Pair(3, 0.5), record, record.tobytes()):
        out = np.zeros(1)
        nk.bind(nk.compile(source, "add"), out, out, pair, None, grid=1, block=1)()
        assert out[0] == 4.5


def test_a_kernel_with_no_arguments(capfd):
    kernel = nk.compile('__global__ void hello() { printf("from %d", gridDim.z); }', "hello")
    nk.bind(kernel, grid=(1, 1, 2), block=1)()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == "from 2from 2"


@pytest.mark.hopper
def test_clusters_and_large_shared_memory(torch, make_graph):
    kernel, out = nk.compile(RANKS, "ranks"), torch.zeros(12, dtype=torch.int32, device="cuda")

    def bound(grid, cluster):
        geometry = {"grid": grid, "block": 1, "cluster": cluster, "shared_bytes": 200_004}
        return nk.bind(kernel, out, np.int32(50_000), **geometry)

    bound((4, 2), (2, 2))()
    assert out[:8].tolist() == [40, 41, 40, 41, 42, 43, 42, 43]
    graph = make_graph(bound(12, 4))
    graph.launch()
    assert out.tolist() == [40, 41, 42, 43] * 3
    for size, cluster in ((9, 3), (7, 1), (12, 2)):
        graph = updated(graph, bound(size, cluster), make_graph, is_same_size=False)
        graph.launch()
        assert out[:size].tolist() == [10 * cluster + i % cluster for i in range(size)]
    with pytest.raises(nk.SpecError, match="shared_bytes is 300,000"):
        nk.bind(kernel, out, np.int32(0), grid=1, block=1, shared_bytes=300_000)


@pytest.mark.hopper
@pytest.mark.parametrize("swizzle", [0, 128])
def test_tensor_maps(torch, swizzle):
    values = np.arange(20 * 128).reshape(20, 128).astype("float16")
    expected = np.pad(values[16:, 64:], ((0, 4), (0, 0))).reshape(8, 8, 8)
    if swizzle:
        expected = np.stack([row[np.arange(8) ^ i] for i, row in enumerate(expected)])
    for place in (np.copy, lambda x: torch.tensor(x).cuda()):
        out, tensor_map = (
            place(0 * values[:4]),
            nk.TensorMap(place(values), box=(8, 64), swizzle=swizzle),
        )
        nk.bind(nk.compile(TILE, "tile"), tensor_map, out, grid=1, block=1)()
        assert out.ravel().tolist() == expected.ravel().tolist()


def test_a_users_kernel_waits_for_ours_in_a_graph(torch, integers, device):
    a, b = integers(2, 2048, 2048)
    out = torch.zeros(2048, 2048, device="cuda")
    gemm = nk.Plan(nk.GemmSpec(dtype="fp16", out_dtype="fp32", layout_b="row")).bind(a, b, out=out)
    arguments = out[-1, -1024:], np.float32(3), np.int32(1024)
    scale = nk.bind(nk.compile(SCALE, "scale<float>"), *arguments, grid=1, block=1024)
    nk.Graph([gemm, scale]).launch()
    assert torch.equal(out[-1, -1024:], 3 * (a[-1].float() @ b[:, -1024:].float()))
    if device.target.has_clusters:
        with pytest.raises(nk.SpecError, match="early kernel"):
            nk.Graph([gemm, gemm]).update([gemm, scale])


def test_a_cubin_for_another_gpu_is_named():
    kernel = nk.compile(SCALE, "scale<float>", target="sm_75")
    with pytest.raises(nk.DeviceError, match="built for sm_75"):
        nk.bind(kernel, None, np.float32(0), np.int32(0), grid=1, block=1)


@pytest.mark.parametrize("shared", ["char* bytes", "SharedStorage& storage"])
def test_an_operator_is_called_with_its_params_and_shared_memory(torch, shared):
    source = """
        struct Reverse {
          struct Params { int* data; };
          struct SharedStorage { int words[32]; };
          void operator()(const Params& params, {{ shared }}) {
            int* words = {{ "storage.words" if "&" in shared else "(int*)bytes" }};
            words[threadIdx.x] = params.data[threadIdx.x];
            __syncthreads();
            params.data[threadIdx.x] = words[31 - threadIdx.x];
          }
        };
    """
    kernel = nk.compile_operator(source, "Reverse", values={"shared": shared})
    data = torch.arange(32, dtype=torch.int32, device="cuda")
    nk.bind(kernel, np.uint64(data.data_ptr()), grid=1, block=32, shared_bytes=128)()
    assert data.tolist() == list(range(31, -1, -1))


def test_cutlasss_64_bit_divider_works_on_the_device():
    source = """
        #include <cutlass/fast_math.h>
        __global__ void divide(uint64_t* numbers, const uint64_t* divisors) {
          auto& number = numbers[threadIdx.x];
          number = cutlass::FastDivmodU64(divisors[threadIdx.x]).divide(number);
        }
    """
    rng = np.random.default_rng(0)
    numbers = rng.integers(0, 2**63, 62, np.uint64)
    divisors = (rng.integers(2**62, 2**63, 62) >> np.arange(62)).astype(np.uint64)
    expected = numbers // divisors
    nk.bind(nk.compile(source, "divide"), numbers, divisors, grid=1, block=62)()
    np.testing.assert_array_equal(numbers, expected)


def test_the_thread_level_testbed():
    result = run_command("check", "thread-gemm")
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("Passed") == result.stdout.count("exact") == 4 * 2 * 8
