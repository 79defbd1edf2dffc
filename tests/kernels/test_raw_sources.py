"""What is read from a source with no device: the preprocessor's tokens, and a kernel's parameters."""

import pytest

import fuseline as fl
from fuseline.backends.raw import Limits
from fuseline.graph.ir.target import Target
from fuseline.kernels.raw.c_kernels import read_c
from fuseline.kernels.raw.geometry import arrange
from fuseline.kernels.raw.preprocessor import Preprocessor
from fuseline.kernels.raw.ptx import read_ptx


def tokens(source, folders=()):
    preprocessor = Preprocessor({"GIVEN": "3"}, folders)
    preprocessor.run(source, "k.c")
    return preprocessor.tokens


def described(declared):
    return [
        f"{p.name} {'writes' if p.written else 'reads'} {p.dtypes[0] if p.dtypes else 'any'}"
        if p.kind == "array"
        else " ".join([p.name, *[f"{dtype}@{offset}" for offset, dtype in p.fields]])
        for p in declared.parameters
    ]


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("#define A A + B\n#define B A\nA B", "A + A A + B"),
        ("#define F(x, y) x * y\n#define G F\nG((1, 2),\n F(3, 4)) F", "( 1 , 2 ) * 3 * 4 F"),
        ("#define J(a, b) a ## b\n#define K(a, b) J(a, b)\nJ(x, GIVEN) K(x, GIVEN) J(, y) J(z, )", "xGIVEN x3 y z"),
        ("#define V(f, ...) f(0, ## __VA_ARGS__)\nV(g) V(g, 1, 2)", "g ( 0 ) g ( 0 , 1 , 2 )"),
        ("#define S(x) #x\nS(a +  b)", '"a + b"'),
        ("#define P (x) \\\n y // z \\\n z\nP /* \n#define P \n */ __LINE__", "( x ) y 6"),
        ("#if GIVEN > 3\na\n#elif defined(GIVEN) && !defined B\nb\n#elif 1\nc\n#else\nd\n#endif", "b"),
        ("#ifndef GIVEN\n#if 1\na\n#else\nb\n#endif\n#else\n#undef GIVEN\nGIVEN\n#endif", "GIVEN"),
        ("#if -7 / 2 == -3 && 010 == 8 && (0 ? 1 : 2) == 2 && 1 + 2 * 3 << 1 == 14\na\n#endif", "a"),
        ("#if -1 > 0u && ~0u >> 63 == 1 && (1 ? -1 : 0u) > 0 && (0u < 1) - 2 < 0 && -2 >> 1u < 0\na\n#endif", "a"),
    ],
)
def test_the_preprocessor(source, wanted):
    assert " ".join(token.text for token in tokens(source)) == wanted


def test_an_endless_include_is_refused(tmp_path):
    (tmp_path / "self.h").write_text('#include "self.h"')
    with pytest.raises(fl.CompileError, match="includes itself"):
        tokens("#include <self.h>", [tmp_path])


def test_parameters_among_cpp():
    source = """
        template <class T, int N = (2 > 1)> struct Box { T x[N]; __device__ T get() const { return x[0]; } };
        namespace a::b { using real = double; constexpr int N = 3; struct alignas(16) P { char c; real r[N - 1]; }; }
        typedef const float* In;
        __global__ void k(int);
        static_assert(sizeof(int) == 4, "{");
        extern "C" { __global__ void other(Box<int> b) {} }
        namespace { __global__ void __launch_bounds__(64 * a::b::N) unread() {}
        static __global__ void k(In x, float* const y, a::b::real const z[], Box<Box<int>>* w, const __half2* h,
            __nv_bfloat16* g, void* v, a::b::P p, unsigned long long int, cuda::std::int16_t s = (1, 2)) { } }"""
    assert described(read_c(tokens(source), "k", "cuda")) == [
        *("x reads float32", "y writes float32", "z reads float64", "w writes any", "h reads float16"),
        *("g writes bfloat16", "v writes any", "p int8@0 float64@8 float64@16", "number 9 uint64@0", "s int16@0"),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("template <class T> __global__ void k(T* x) {}", "a template cannot be launched"),
        ("__global__ void k(int* x) {} __global__ void k(float* x) {}", "2 kernels named 'k'"),
        ("__global__ void k(float** x) {}", "'x' cannot be passed"),
        ("struct S { float* p; }; __global__ void k(S s) {}", "'s' cannot be passed"),
        ("struct S { int bits : 3; }; __global__ void k(S s) {}", "'s' cannot be passed"),
        ("struct S { char c; int i; } __attribute__((packed)); __global__ void k(S s) {}", "'s' cannot be passed"),
        ("#pragma pack(1)\nstruct S { char c; int i; }; __global__ void k(S s) {}", "pragma pack"),
        ("namespace a { struct S { int i; }; } struct S { char c; }; __global__ void k(a::S s) {}", "'s' cannot be"),
        ("namespace a { typedef int T; } typedef double T; __global__ void k(a::T t) {}", "'t' cannot be passed"),
    ],
)
def test_a_parameter_whose_layout_is_not_known_is_refused(source, message):
    with pytest.raises(fl.CompileError, match=message):
        read_c(tokens(source), "k", "cuda")


def test_parameters_in_ptx():
    source = """// .entry k(.param .u8 no) {
        .visible .entry other() { ret; }
        .visible .entry k(.param .u64 .ptr .global .align 16 p, .param .f32 f, .param .s16 s, .param .align 4 .b8 b[2])
        .reqntid 32, 2 .maxntid 64, 2, 1 { ret; }"""
    declared = read_ptx(source, "k")
    assert described(declared) == ["p uint64@0", "f float32@0", "s int16@0", "b uint8@0 uint8@1"]
    assert (declared.group, declared.threads) == ((32, 2, 1), 128)


@pytest.mark.parametrize(
    ("shape", "group"),
    [
        ((1 << 20,), (256, 1, 1)),
        ((960,), (192, 1, 1)),
        ((1009,), (1, 1, 1)),
        ((48, 30, 7), (48, 5, 1)),
        ((256, 1 << 17), (256, 4, 1)),
    ],
)
def test_a_chosen_group_divides_the_shape_and_fits_the_grid(shape, group):
    limits, target = Limits(1024, (1024, 1024, 64), (1 << 31, 65535, 65535), 0), Target(True, 32, 0, 0, 0)
    assert arrange(shape, None, None, limits, target, "")[1] == group
