import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.ops.custom.arguments import parameter_sizes
from nvrtc_kernels.ops.custom.stores import written_parameters
from tests.support.processes import NO_GPU, ROOT, run_command

SCALE = """
template <class T>
__global__ void scale(T* x, T factor, int n) {
  if (threadIdx.x < n) x[threadIdx.x] *= factor;
}
"""


def compiled(source=SCALE, name="scale<float>", **arguments):
    return nk.compile(source, name, **{"target": "sm_90a", **arguments})


def test_a_name_expression_is_resolved_and_cached(empty_cache):
    single, double = compiled(), compiled(name="scale<double>")
    assert (single.name, double.name) == ("_Z5scaleIfEvPT_S0_i", "_Z5scaleIdEvPT_S0_i")
    assert (parameter_sizes(single), parameter_sizes(double)) == ([8, 4, 4], [8, 8, 4])
    before = nk.stats().compiles
    assert compiled() == single
    assert compiled("\ufeff" + SCALE.replace("\n", "\r\n")) == single
    assert nk.stats().compiles == before
    assert single.path.parent == empty_cache / "v1"


def test_a_virtual_target_gives_ptx_alone():
    kernel = compiled(target="compute_75")
    assert ".target sm_75" in kernel.ptx
    assert kernel.cubin == b""


def test_headers_options_and_values_reach_the_kernel_and_its_id():
    def build(header=1000, option=200, value=30):
        source = '#include "my/n.h"\n__global__ void put(int* x) { *x = A + B + {{ c }}; }'
        headers, options = {"my/n.h": f"#define A {header}"}, [f"-DB={option}", "-std=c++20"]
        return compiled(source, "put", headers=headers, options=options, values={"c": value})

    assert "1230" in build().ptx
    assert "warning" not in build().log
    assert len({build().id, build(header=1).id, build(option=1).id, build(value=1).id}) == 4


def test_parameters_of_every_kind_have_their_size():
    source = """
        struct alignas(64) Map { char bytes[128]; };
        struct Pair { short a; double b; };
        extern "C" __global__ void f(bool, short, const __grid_constant__ Map, Pair, float*) {}
        extern "C" __global__ void none() {}
    """
    assert parameter_sizes(compiled(source, "f")) == [1, 2, 128, 16, 8]
    assert parameter_sizes(compiled(source, "none")) == []


def test_an_unknown_name_gives_the_log_and_the_line_and_nothing_is_cached(empty_cache):
    with pytest.raises(nk.CompileError, match=r"\(4\).*fuctor") as caught:
        compiled(SCALE.replace("*= factor", "*= fuctor"))
    assert caught.value.source_line == "if (threadIdx.x < n) x[threadIdx.x] *= fuctor;"
    with pytest.raises(nk.CompileError, match="scael"):
        compiled(name="scael<float>")
    assert list((empty_cache / "v1").iterdir()) == []


def test_a_file_beside_the_program_is_not_included_unseen(tmp_path, monkeypatch):
    (tmp_path / "local.h").write_text("")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(nk.CompileError, match=r"local\.h"):
        compiled('#include "local.h"\n' + SCALE)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"target": "sm_12"}, "target is 'sm_12'"),
        ({"options": "-DX"}, "Give a list"),
        ({"options": ["-I/usr/include"]}, "give its text in `headers`"),
        ({"options": ["-arch=sm_80"]}, "Use `target`"),
        ({"source": '#include "/etc/hosts"'}, "give its text in `headers`"),
        ({"source": SCALE.encode()}, "source is a bytes"),
        ({"source": SCALE.encode("utf-16-le").decode()}, "encoding"),
        ({"source": "\n{{ size }}", "values": {}}, "Line 2 .* 'size' is undefined"),
        ({"source": "\n\n{% if %}", "values": {}}, "Line 3 "),
        ({"name": ""}, "name is ''"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(nk.SpecError, match=words):
        compiled(**arguments)


@pytest.mark.slow
def test_an_entry_point_for_a_tensor_contraction():
    source = (ROOT / "examples" / "contraction.cu").read_text()
    kernel = nk.compile_operator(source, "Contraction", target="sm_90a")
    (params_bytes,) = parameter_sizes(kernel)
    assert params_bytes > 2 * 128  # its tensor maps alone
    assert "wgmma.mma_async" in kernel.ptx
    assert "cp.async.bulk.tensor.5d" in kernel.ptx
    assert ".maxntid 384" in kernel.ptx


def test_the_thread_level_testbed_builds_without_a_gpu():
    flags = ["--m=4", "--n=5", "--k=3", "--dtype=fp64", "--layout-a=col", "--layout-b=row"]
    assert run_command("check", "thread-gemm", *flags, **NO_GPU).returncode == 3
    result = run_command("check", "thread-gemm", *flags, "--compile-only", **NO_GPU)
    assert (result.returncode, result.stdout) == (0, "All 2 compiled. Nothing was launched.\n")


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("b[threadIdx.x] = a[threadIdx.x] + c[0];", {1}),
        ("b[int(a[0])] = 1; atomicAdd(c, 1);", {1, 2}),
        ("for (float* p = a[0] > 0 ? b : c; *p; p += 7) *p = 0;", {1, 2}),
        ("if (a[0]) clear(c);", {2}),
        ("__shared__ float s[32]; s[threadIdx.x] = a[0]; __syncthreads(); c[0] = s[3];", {2}),
    ],
)
def test_the_parameters_that_a_kernel_writes_through_are_found(body, written):
    source = "__noinline__ __device__ void clear(float* p) { p[threadIdx.x] = 0; }\n"
    kernel = compiled(source + f"__global__ void k(float* a, float* b, float* c) {{ {body} }}", "k")
    assert written_parameters(kernel.ptx, kernel.name) == written
