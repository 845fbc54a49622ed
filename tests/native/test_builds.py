"""Builds the C++ kernel tests with each toolchain, and runs them on each instruction set."""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import prefold_native
import pytest

from tests.support.tools import require, run, tool

NATIVE = Path(__file__).parents[2] / "native"
SANITIZERS = "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
MODELS = "PREFOLD_MODEL_EXTENSIONS=ON"
MODELLED = {"avx512": "amx", "avx2": "avxvnni"}

on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="stands in for other processors on x86-64 Linux"
)


def build(directory: Path, compiler: str, flags: str = "-O3", options: Sequence[str] = ()) -> Path:
    """Builds with warnings as errors. The default flags are those of a wheel."""
    cmake = tool("cmake")
    settings = [
        "PREFOLD_TESTS=ON",
        "PREFOLD_STRICT=ON",
        f"CMAKE_CXX_COMPILER={tool(compiler)}",
        f"CMAKE_CXX_FLAGS={flags}",
        *options,
    ]
    run(cmake, "-S", NATIVE, "-B", directory, *(f"-D{setting}" for setting in settings))
    run(cmake, "--build", directory, "--parallel", str(min(os.cpu_count() or 1, 8)))
    return directory / "kernel_tests"


def only(*instruction_sets: str) -> str:
    """Each instruction set takes about a minute to compile."""
    return f"PREFOLD_INSTRUCTION_SETS={';'.join(instruction_sets)}"


def passed(output: list[str]) -> list[str]:
    return [line.removeprefix("passed ") for line in output if line.startswith("passed ")]


def check_with_models(program: Path, instruction_sets: Sequence[str]) -> list[str]:
    """Each modelled extension passes its tests, and with one wrong bit in the model it fails its check."""
    output = run(program)
    extensions = [MODELLED[name] for name in instruction_sets if name in MODELLED]
    assert set(passed(output)) - {"i8mm"} == {*instruction_sets, *extensions}
    if extensions:
        listed = run(program, "--list")
        assert listed[0] == extensions[0] and sorted(listed) == sorted([*instruction_sets, *extensions])
        assert run(program, "--list-broken") == [*listed, *(f"{name} disagrees" for name in extensions)]
    return output


def ordinary_sets() -> list[str]:
    return [name for name in prefold_native.instruction_sets() if name not in prefold_native.extensions()]


@pytest.mark.slow
def test_gcc_under_sanitizers(tmp_path: Path) -> None:
    best = ordinary_sets()[0]
    check_with_models(build(tmp_path, "g++", SANITIZERS, [only(best), MODELS]), [best])


@pytest.mark.exhaustive
def test_the_other_instruction_sets_under_sanitizers(tmp_path: Path) -> None:
    others = ordinary_sets()[1:] or ["plain"]
    check_with_models(build(tmp_path, "g++", SANITIZERS, [only(*others), MODELS]), others)


@pytest.mark.exhaustive
@on_x86_linux
def test_an_assembler_too_old_for_an_extension_builds_the_rest(tmp_path: Path) -> None:
    require("avx2" in prefold_native.instruction_sets(), "AVX2")
    program = build(tmp_path, "g++", "-O0 -Wa,-march=generic64+avx2+fma+f16c+xsave+ibt", [only("avx2"), MODELS])
    assert run(program, "--list") == ["avx2"]


@pytest.mark.slow
@pytest.mark.parametrize("which", ["the best", pytest.param("all", marks=pytest.mark.exhaustive)])
def test_clang_with_libcxx(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, which: str) -> None:
    """The compiler and library of a Mac. One build gives both the module and the kernel tests."""
    built = ordinary_sets() if which == "all" else ordinary_sets()[:1]
    monkeypatch.setenv("CXX", tool("clang++"))
    monkeypatch.setenv("CXXFLAGS", "-stdlib=libc++")
    settings = [
        f"-Cbuild-dir={tmp_path / 'build'}",
        "-Ccmake.define.PREFOLD_TESTS=ON",
        "-Ccmake.define.PREFOLD_STRICT=ON",
        f"-Ccmake.define.{only(*built)}",
    ]
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, *settings, NATIVE.parent)

    script = "import prefold_native as n; print(n.__file__, *n.instruction_sets(), sep='\\n')"
    module, *instruction_sets = run(sys.executable, "-S", "-c", script, cwd=tmp_path)  # -S hides the installed one
    assert Path(module).parent == tmp_path
    assert b"libc++" in Path(module).read_bytes()
    assert [name for name in instruction_sets if name not in prefold_native.extensions()] == built
    assert passed(run(tmp_path / "build" / "kernel_tests")) == instruction_sets


@pytest.mark.slow
@on_x86_linux
def test_clang_accepts_neon(tmp_path: Path) -> None:
    """Clang is stricter than GCC about mixing vector types."""
    target = ["--target=aarch64-linux-gnu", "-march=armv8.2-a+dotprod"]
    isa = ["-DPREFOLD_ISA=neon", '-DPREFOLD_ISA_NAME="neon"', '-DPREFOLD_ISA_HEADER="simd/neon.h"']
    isa.append('-DPREFOLD_EXTENSION_HEADER="kernels/extensions/i8mm.h"')
    checks = ["-std=c++20", "-Wall", "-Wextra", "-Werror"]
    clang = [tool("clang++"), *target, *isa, *checks, f"-I{NATIVE}"]
    assert run(*clang, "-fsyntax-only", NATIVE / "kernels/build.cpp") == []

    (tmp_path / "assembly.cpp").write_text(
        '#include "simd/i8mm.h"\n'
        "using namespace prefold::neon;\n"
        "Ints both(Ints x) { return dot_same_bytes(i8mm::dot_pairs(x, x, x), x, 1); }\n"
    )
    assert run(*clang, "-c", "assembly.cpp", cwd=tmp_path) == []


@pytest.mark.slow
@on_x86_linux
def test_neon_and_i8mm_under_qemu(tmp_path: Path) -> None:
    qemu = tool("qemu-aarch64")
    # Static, so that qemu needs no path to the target's libraries.
    options = ["CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64", "CMAKE_EXE_LINKER_FLAGS=-static"]
    program = build(tmp_path, "aarch64-linux-gnu-g++", options=[*options, only("neon")])
    assert passed(run(qemu, "-cpu", "neoverse-n1", program)) == ["neon"]
    assert passed(run(qemu, "-cpu", "max", program, "i8mm")) == ["i8mm"]
    # It is the default on a Neoverse V1, but not on an Apple M2.
    assert run(qemu, "-cpu", "max,midr=0x411fd401", program, "--list") == ["i8mm", "neon"]
    assert run(qemu, "-cpu", "max,midr=0x611f0330", program, "--list") == ["neon", "i8mm"]


@pytest.mark.slow
@on_x86_linux
def test_avx512_through_simde_and_a_model_of_amx(tmp_path: Path) -> None:
    require("avx2" in prefold_native.instruction_sets(), "AVX2")
    probe = subprocess.run(
        [tool("g++"), "-E", "-x", "c++", "-"],
        input=b"#include <simde/simde-common.h>",
        capture_output=True,
        check=False,
    )
    require(probe.returncode == 0, "SIMDe")
    program = build(tmp_path, "g++", "-O1", ["PREFOLD_EMULATE_AVX512=ON", only("avx512"), MODELS])
    assert "avx512 is emulated" in check_with_models(program, ["avx512"])


def test_sources_are_formatted() -> None:
    sources = [*NATIVE.rglob("*.h"), *NATIVE.rglob("*.cpp")]
    assert sources
    run(tool("clang-format"), "--dry-run", "--Werror", *sources)
