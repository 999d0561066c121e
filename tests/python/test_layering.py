"""Each folder of csrc/ includes only the folders that it may."""

import re
from collections import defaultdict
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "csrc"

MAY_INCLUDE = {
    "core": set(),
    "config": {"core"},
    "graph": {"core"},
    "schedule": {"core"},
    "program": {"core", "config", "graph", "schedule"},
    "planner": {"core", "config", "graph", "schedule", "program"},
    "device": {"core"},
    "comm": {"core", "device"},
    "storage": {"core"},
    "data": {"core", "storage"},
    "checkpoint": {"core", "storage", "comm"},
}
MAY_INCLUDE["runtime"] = set(MAY_INCLUDE)
MAY_INCLUDE["bindings"] = set(MAY_INCLUDE)

WITHIN_RUNTIME = {
    "backend": set(),
    "execution": {"backend"},
    "saving": {"backend", "execution"},
    "supervision": {"backend", "execution"},
    "reporting": {"backend", "execution"},
}
WITHIN_RUNTIME["islands"] = set(WITHIN_RUNTIME)
WITHIN_RUNTIME["training"] = set(WITHIN_RUNTIME)


def includes():
    """Each source file, relative to csrc/, with each header that it includes."""
    found = [
        (file.relative_to(SOURCE), header)
        for file in sorted(SOURCE.rglob("*"))
        if file.suffix in (".h", ".cpp", ".cu", ".cuh")
        for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE)
    ]
    assert found
    return found


def test_every_folder_is_in_the_table():
    assert {path.name for path in SOURCE.iterdir() if path.is_dir()} <= set(MAY_INCLUDE)


def test_folders_include_only_what_they_may():
    def is_allowed(folder, header):
        used = header.partition("/")[0]
        is_ours = "/" in header and used in MAY_INCLUDE
        return ".." not in header and (not is_ours or used in {folder, *MAY_INCLUDE[folder]})

    assert [(f, header) for f, header in includes() if not is_allowed(f.parts[0], header)] == []


def test_the_folders_of_the_runtime_include_only_what_they_may():
    assert {path.name for path in (SOURCE / "runtime").iterdir()} == set(WITHIN_RUNTIME)
    within = [
        (file, file.parts[1], header.split("/")[1])
        for file, header in includes()
        if file.parts[0] == "runtime" and header.startswith("runtime/")
    ]
    assert [(f, used) for f, own, used in within if used not in {own, *WITHIN_RUNTIME[own]}] == []


def test_only_the_mpi_back_end_sees_mpi():
    users = {file for file, header in includes() if re.fullmatch(r"mpi(-ext)?\.h", header)}
    assert [file for file in users if not file.is_relative_to("comm/mpi")] == []


def test_only_the_plugin_sees_cuda():
    nvidia = r"(cuda|cublas|cudnn|nccl|nvrtc|nvtx3/)\w*\.h"
    users = {file for file, header in includes() if re.fullmatch(nvidia, header)}
    assert {"/".join(file.parts[:2]) for file in users} == {"device/cuda", "comm/nccl"}


def types_of(file):
    """The names of the types that a file defines outside any class."""
    pattern = r"^(?:(?:struct|class|union|enum class|enum) (\w+)(?: [^;]*)?\{|using (\w+) =)"
    return {own or alias for own, alias in re.findall(pattern, file.read_text(), re.MULTILINE)}


def test_one_name_means_one_type():
    """A name that a header gives is no other type's, but for its twin in the other back end."""
    files = defaultdict(set)
    for file, _ in includes():
        for name in types_of(SOURCE / file):
            files[name].add(file)

    def is_reused(found):
        back_ends = [file.parts[1] for file in found if file.parts[0] == "device"]
        are_twins = len(found) == 2 and sorted(back_ends) == ["cpu", "cuda"]
        in_header = any(file.suffix in (".h", ".cuh") for file in found)
        return len(found) > 1 and in_header and not are_twins

    assert files["Program"] == {Path("program/program.h")}
    assert {name: found for name, found in files.items() if is_reused(found)} == {}
