"""`make install`, and what a C programmer does with its result."""

import os
import re
import shlex

import pytest

from programs import BUILD, DEMO_ENCODER, ROOT, call_run
from tools import run

EXAMPLE = ROOT / "examples" / "embed.c"


def make(*arguments):
    return run("make", "-C", ROOT, f"BUILD={os.path.relpath(BUILD, ROOT)}", *arguments)


def pkg_config(prefix, *arguments):
    return shlex.split(run("pkg-config", *arguments, "onnxfuse", env={"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}))


def files_under(folder):
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a prefix")
    make("install", f"PREFIX={folder}")
    return folder


def test_destdir_stages_and_uninstall_removes_everything(tmp_path):
    make("install", "PREFIX=/opt/fuse", f"DESTDIR={tmp_path}")
    assert [path.name for path in tmp_path.iterdir()] == ["opt"]
    assert pkg_config(tmp_path / "opt/fuse", "--cflags") == ["-I/opt/fuse/include"]
    make("uninstall", "PREFIX=/opt/fuse", f"DESTDIR={tmp_path}")
    assert files_under(tmp_path) == []


def test_nothing_refers_to_the_build_folder(prefix):
    for binary in [*prefix.glob("bin/*"), *prefix.glob("lib/*.so")]:
        assert str(BUILD) not in run("readelf", "--dynamic", binary)
    assert run(prefix / "bin" / "onnx-run", "--version", cwd="/") == call_run("--version").stdout


@pytest.mark.parametrize("linking", ["shared", "static"])
def test_the_c_example_builds_through_pkg_config(tmp_path, prefix, linking):
    flags = pkg_config(prefix, "--cflags", "--libs", *(["--static"] if linking == "static" else []))
    if linking == "static":
        flags[flags.index("-lonnxfuse")] = "-l:libonnxfuse.a"
    run("cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", EXAMPLE, *flags, "-o", tmp_path / "embed")
    printed = run(tmp_path / "embed", DEMO_ENCODER, tmp_path / "fused.onnx")
    assert re.fullmatch(r"fused 2 blocks\nran on .+\nlast_hidden_state begins with -?\d\.\d{4}\n", printed)
    assert len(EXAMPLE.read_text().splitlines()) < 60


@pytest.mark.parametrize(("library", "scope"), [("libonnxfuse.so", "--dynamic"), ("libonnxfuse.a", "--extern-only")])
def test_the_library_exports_its_header_and_nothing_else(prefix, library, scope):
    exported = re.findall(r"^\w+ \w (\S+)$", run("nm", scope, "--defined-only", prefix / "lib" / library), re.MULTILINE)
    declared = re.findall(r"^ONNXFUSE_API [^(]*?(\w+)\(", (prefix / "include/onnxfuse.h").read_text(), re.MULTILINE)
    assert sorted(exported) == sorted(declared)


def test_the_library_has_no_global_state(prefix):
    symbols = run("objdump", "--syms", prefix / "lib" / "libonnxfuse.a")
    assert re.findall(r" O \.(?:bss|data|data\.rel|data\.rel\.local)\t\w+ +(.+)", symbols) == []


@pytest.mark.parametrize(("program", "flag"), [("onnx-fuse", "--external-data"), ("onnx-run", "--top-p")])
def test_the_manual_page_renders_without_warnings(prefix, program, flag):
    page = prefix / "share/man/man1" / f"{program}.1"
    assert run("sh", "-c", 'groff -man -ww -z "$0" 2>&1', page) == ""
    text = run("groff", "-man", "-Tascii", "-P-cbou", page)
    assert all(part in text for part in ("SYNOPSIS", "EXAMPLES", "EXIT STATUS", flag))


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("onnx-fuse in --dt", "--dtype"),
        ("onnx-fuse in --target ort", "ort-cuda ort-cpu"),
        ("onnx-run gen", "generate"),
        ("onnx-run generate model --top", "--top-k --top-p"),
        ("onnx-run model --top", ""),
    ],
)
def test_completion(prefix, line, offered):
    script = f"""
        PATH="$0/bin:$PATH"
        source "$0/share/bash-completion/completions/{line.split()[0]}"
        COMP_WORDS=({line}) COMP_CWORD={line.count(" ")}
        _onnx_fuse
        echo "${{COMPREPLY[*]}}"
    """
    assert run("bash", "-c", script, prefix, cwd=prefix) == f"{offered}\n"
