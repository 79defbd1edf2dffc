"""A source that exceeds a limit is refused by name, and a large one within the limits gives the right value."""

import sys

import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.kernels.raw.ptx import read_ptx

MAX = "#define MAX(a, b) ((a) > (b) ? (a) : (b))\n"
DEPTH, OPERATORS = "512 levels of nested", "10,000 operators"
CHARACTERS, TOKENS, MACRO_TOKENS = "16,777,216 characters", "1,000,000 tokens", "400,000 tokens from macros"
ALL, LINKS = "67,108,864 characters", "2,048 assignments"


def cuda(value="1", before="", statements=""):
    return f"{before}\n__global__ void k(float* y) {{ int n = 1; {statements} y[0] = {value}; }}"


def opencl(value="1", before="", statements=""):
    return f"{before}\nkernel void k(global float* y) {{ int n = 1; {statements} y[0] = {value}; }}"


def wgsl(value="1.0", before="", size="1"):
    binding = "@group(0) @binding(0) var<storage, read_write> y: array<f32>;"
    return f"{before}\n{binding}\n@compute @workgroup_size({size}) fn k() {{ y[0] = {value}; }}"


def nest(opening, inner, closing, depth):
    return opening * depth + inner + closing * depth


def ladder(first, step, count):
    """Lines of which each, `{1}`, is made of the one before, `{0}`."""
    return "\n".join([first, *(step.format(n, n + 1) for n in range(count)), ""])


def instances():
    calls = [", ".join("sy"[n >> bit & 1] for bit in range(6)) for n in range(64)]
    helper = f"__device__ void f({', '.join(f'float* p{n}' for n in range(6))}) {{}}"
    return cuda("1", helper, "__shared__ float s[1];" + "".join(f"f({call});" for call in calls))


PREPROCESSED = {
    "long source": (lambda: cuda(before=" " * (1 << 24)), CHARACTERS),
    "many tokens": (lambda: cuda(statements="n++;" * 2_000_000), TOKENS),
    "many lines": (lambda: cuda(before="\n" * 2_000_000), TOKENS),
    "nested macros": (lambda: cuda(nest("MAX(1,", "1", ")", 25), MAX), MACRO_TOKENS),
    "doubling macros": (lambda: cuda("A40", ladder("#define A0 +1", "#define A{1} A{0} A{0}", 40)), MACRO_TOKENS),
    "empty macros": (lambda: cuda("A40 1", ladder("#define A0", "#define A{1} A{0} A{0}", 40)), MACRO_TOKENS),
    "doubling calls": (
        lambda: cuda("A40(1)", ladder("#define A0(x) +x", "#define A{1}(x) A{0}(x) A{0}(x)", 40)),
        MACRO_TOKENS,
    ),
    "wide macro": (lambda: cuda("A " * 1000, "#define A" + " +1" * 1000), MACRO_TOKENS),
    "wide macro with parameters": (lambda: cuda("A(1) " * 1000, "#define A(x)" + " +x" * 1000), MACRO_TOKENS),
    "unclosed calls": (lambda: cuda("MAX(" * 20_000, MAX), MACRO_TOKENS),
    "pasting": (lambda: cuda(nest("D(", "a", ")", 40), "#define J(a) a##a\n#define D(a) J(a)"), ALL),
    "quoting": (lambda: cuda(nest("D(", "a", ")", 40), "#define Q(a) #a\n#define D(a) Q(a)"), ALL),
    "nested arguments": (lambda: cuda(nest("F(", "1", ")", 200), "#define F(a) a"), "128 levels of macros"),
    "chain of macros": (lambda: cuda("A999", ladder("", "#define A{1} A{0}", 999)), "128 levels of macros"),
    "nested #if": (lambda: cuda(before=nest("#if 1\n", "", "#endif\n", 20_000)), "512 levels of #if"),
    "brackets in #if": (lambda: cuda(before=f"#if {nest('(', '1', ')', 20_000)}\n#endif"), DEPTH),
    "negations in #if": (lambda: cuda(before=f"#if {'!' * 20_000}1\n#endif"), DEPTH),
    "choices in #if": (lambda: cuda(before=f"#if {'0 ? 1 : ' * 20_000}1\n#endif"), DEPTH),
    "long number": (lambda: cuda("9" * 5000), "2,048 characters in a number"),
    "long fraction": (lambda: cuda("." + "9" * 5_000_000), "2,048 characters in a number"),
    "long number in #if": (lambda: cuda(before=f"#if {'9' * 5000}\n#endif"), "2,048 characters in a number"),
    "pasted number": (
        lambda: cuda(nest("D(", "9", ")", 13), "#define J(a) a##a\n#define D(a) J(a)"),
        "2,048 characters in a number",
    ),
    "parentheses": (lambda: cuda(nest("(", "1", ")", 20_000)), DEPTH),
    "subscripts": (lambda: cuda(nest("y[", "0", "]", 20_000)), DEPTH),
    "blocks": (lambda: cuda(statements=nest("{", "", "}", 20_000)), DEPTH),
    "negations": (lambda: cuda("!" * 20_000 + "n"), DEPTH),
    "sum": (lambda: cuda("n + " * 50_000 + "n"), OPERATORS),
    "casts": (lambda: cuda("(int)" * 2000 + "n"), DEPTH),
    "assignments": (lambda: cuda("n = " * 9000 + "1"), LINKS),
    "else if": (lambda: cuda(statements="if (n) { n++; } else " * 9000 + ";"), LINKS),
    "loops": (lambda: cuda(statements="for (; n; n--) " * 9000 + ";"), LINKS),
    "commas": (lambda: cuda(statements="n, " * 50_000 + "n;"), OPERATORS),
}
TRANSLATED = {
    "casts of C++": (lambda: cuda("static_cast<int> " * 2000 + "(n)"), DEPTH),
    "assignments": (lambda: cuda("n = " * 2000 + "1"), DEPTH),
    "choices": (lambda: cuda("n ? 1 : " * 2000 + "1"), DEPTH),
    "else if": (lambda: cuda(statements="if (n) n++; else " * 2000 + ";"), DEPTH),
    "loops": (lambda: cuda(statements="while (n) " * 2000 + ";"), DEPTH),
    "calls": (
        lambda: cuda("f600()", ladder("int f0() { return 1; }", "int f{1}() {{ return f{0}(); }}", 600)),
        DEPTH,
    ),
    "calls under every operator": (
        lambda: cuda(
            "f600()",
            ladder(
                "int f0() {}", "int f{1}() {{ int a[] = {{1 || 1 && 1 | 1 ^ 1 & 1 == 1 < 1 << 1 + 1 * f{0}()}}; }}", 600
            ),
        ),
        DEPTH,
    ),
    "pointers": (lambda: cuda(statements=f"int {'*' * 500}p;"), "128 levels of pointers"),
    "axes": (lambda: cuda(statements=f"int a{'[1]' * 2000};"), "128 levels of pointers"),
    "typedefs": (lambda: cuda(before=ladder("typedef int T0;", "typedef T{0}* T{1};", 2000)), "128 levels of pointers"),
    "doubling structs": (
        lambda: cuda(before=ladder("struct S0 { int a; };", "struct S{1} {{ S{0} a, b; }};", 40)),
        "16,384 members",
    ),
    "doubling constants": (
        lambda: cuda("a40", ladder("const int a0 = 1;", "const int a{1} = a{0} + a{0};", 40)),
        "characters of constants",
    ),
    "doubling barriers": (
        lambda: cuda("1", ladder("void f0() { __syncthreads(); }", "void f{1}() {{ f{0}(); f{0}(); }}", 40), "f40();"),
        "4,096 barriers",
    ),
    "address spaces": (instances, "32 combinations"),
    "types in types": (lambda: cuda(nest("sizeof(struct { char a[", "1", "]; })", 40)), "256 readings"),
    "initialisers in initialisers": (
        lambda: cuda(nest("B{", "1", "}.a.n", 40), "struct A { int n; }; struct B { A a; };"),
        "256 readings",
    ),
}
WGSL = {
    "long source": (lambda: wgsl(before=" " * (1 << 24)), CHARACTERS),
    "many tokens": (lambda: wgsl(before=";" * 2_000_000), TOKENS),
    "many lines": (lambda: wgsl(before="\n" * 2_000_000), TOKENS),
    "parentheses": (lambda: wgsl(nest("(", "1.0", ")", 20_000)), DEPTH),
    "negations": (lambda: wgsl("- " * 20_000 + "1.0"), DEPTH),
    "sum": (lambda: wgsl("y[0] + " * 50_000 + "1.0"), OPERATORS),
    "long number": (lambda: wgsl("9" * 5000), "2,048 characters in a number"),
    "arrays": (lambda: wgsl(before=f"alias A = {nest('array<', 'f32', ', 1>', 5000)};"), LINKS),
    "constants": (lambda: wgsl("1.0", ladder("const a0 = 1;", "const a{1} = a{0};", 600), "a600"), DEPTH),
}
WITHIN = {
    "nested macros": (cuda(nest("MAX(1,", "7", ")", 8), MAX), 7),
    "unrolled macros": (cuda("n", ladder("#define A0 n += 2;", "#define A{1} A{0} A{0}", 10), "A10"), 2049),
    "parentheses": (cuda(nest("(1 + ", "n", ")", 200)), 201),
    "else if": (cuda("n", "", "".join(f"if (n == {200 - n}) n = {n}; else " for n in range(200)) + ";"), 199),
    "calls": (
        cuda(
            "f200()", ladder("__device__ int f0() { return 0; }", "__device__ int f{1}() {{ return f{0}() + 1; }}", 200)
        ),
        200,
    ),
    "sum of casts": (cuda("(float)(n) + " * 1000 + "n"), 1001),
    "many comments": (cuda("/**/ " * 1000 + "n"), 1),
    "many statements": (cuda("n", "", "if (n) { n += 1; } " * 2100), 2101),
    "sum": (cuda("n + " * 2000 + "n"), 2001),
    "table": (
        cuda("t[n + 11000]", f"__constant__ const int t[] = {{{', '.join(str(-n) for n in range(12_000))}}};"),
        -11_001,
    ),
    "every digit of a float": (cuda(f"0.5{'0' * 1100}f"), 0.5),
}


def launched(source, language="cuda", **options):
    fl.RawKernel(source, "k", language, **options).launch(1, y := xp.zeros(1, "f4"))
    return float(y[0])


def assert_refused(source, limit, language="cuda", **options):
    before = sys.getrecursionlimit()
    with pytest.raises(fl.CompileError, match=f"exceeds the limit of .*{limit}"):
        launched(source, language, **options)
    assert sys.getrecursionlimit() == before


@pytest.mark.parametrize("case", PREPROCESSED)
def test_an_oversized_source_is_refused(c_device, case):
    source, limit = PREPROCESSED[case]
    assert_refused(source(), limit)


@pytest.mark.parametrize("c_device", ["opencl"], indirect=True)
@pytest.mark.parametrize("case", TRANSLATED)
def test_an_oversized_translation_is_refused(c_device, case):
    source, limit = TRANSLATED[case]
    assert_refused(source(), limit)


@pytest.mark.parametrize("c_device", ["host"], indirect=True)
def test_a_doubling_translation_of_vectors_is_refused(c_device):
    nested = nest("v[(int)(", "v[0]", " += 1).x]", 40)
    with pytest.raises(fl.CompileError):
        launched(opencl(statements=f"float2 v[1]; {nested} += 1;"), "opencl")


@pytest.mark.parametrize("case", WGSL)
def test_oversized_wgsl_is_refused(wgsl_device, case):
    source, limit = WGSL[case]
    assert_refused(source(), limit, "wgsl")


@pytest.mark.parametrize(
    ("parameter", "limit"),
    [("p[99999999999]", "32,764 bytes"), (f"p[{'9' * 5000}]", "2,048 characters")],
    ids=["size", "digits"],
)
def test_oversized_ptx_is_refused(parameter, limit):
    with pytest.raises(fl.CompileError, match=limit):
        read_ptx(f".entry k(.param .b8 {parameter}) {{ ret; }}", "k")


@pytest.mark.parametrize(
    ("leaf", "limit"),
    [
        ("", "2,048 inclusions"),
        ("int a;\n" * 5000, MACRO_TOKENS),
        (f"#if 0\n{'a ' * 5000}\n#endif", "8,000,000 tokens"),
        (" " * (1 << 25), CHARACTERS),
    ],
    ids=range(4),
)
def test_included_files_count_each_time(c_device, tmp_path, leaf, limit):
    (tmp_path / "0.h").write_text(leaf)
    for n in range(30):
        (tmp_path / f"{n + 1}.h").write_text(f'#include "{n}.h"\n' * 2)
    assert_refused(cuda(before='#include "30.h"'), limit, include_dirs=tmp_path)


def test_a_refusal_gives_the_line(c_device):
    with pytest.raises(fl.CompileError, match=r"^k\.cu:3: "):
        launched(cuda(nest("MAX(1,", "1", ")", 25), MAX))


@pytest.mark.parametrize("case", WITHIN)
def test_a_large_source_within_the_limits_runs(c_device, case):
    source, wanted = WITHIN[case]
    assert launched(source) == wanted


def test_wgsl_constants_are_worked_out_once(wgsl_device):
    assert launched(wgsl("3.0", ladder("const a0 = 1;", "const a{1} = a{0} * a{0};", 60), "a60"), "wgsl") == 3
