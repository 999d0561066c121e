"""Builds Sennit from the bundle, tests it on this machine's GPUs, and writes one report.

It needs no network. Each stage runs even if an earlier test has failed, since a visit to a GPU may
be short. --rehearse puts the host harness in the GPU's place, and so measures nothing.
"""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

ROOT = Path(__file__).absolute().parents[2]
WORK = ROOT / "build/gpu-check"
BUNDLE, BUILD, PACKAGE = WORK / "bundle", WORK / "build", WORK / "package"
LIBRARIES = BUNDLE / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
OPEN_MPI = LIBRARIES / "openmpi"


def environment():
    """Puts the bundle first, except for Python packages that the machine has already."""

    def before(name, *folders):
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    python = [PACKAGE, ROOT / "tests/python", *sys.path[1:], BUNDLE / "python"]
    return os.environ | {
        "PATH": before("PATH", BUNDLE / "usr/bin"),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", LIBRARIES),
        "PYTHONPATH": os.pathsep.join(map(str, python)),
        "OPAL_PREFIX": str(BUNDLE / "usr"),
        "OPAL_LIBDIR": str(OPEN_MPI / "lib"),
        "OPAL_PKGLIBDIR": str(OPEN_MPI / "lib/openmpi3"),
        "OPAL_PKGDATADIR": str(BUNDLE / "usr/share/openmpi"),
        "PMIX_PREFIX": str(LIBRARIES / "pmix2"),
        "PMIX_PKGLIBDIR": str(LIBRARIES / "pmix2/lib/pmix"),
        "PMIX_PKGDATADIR": str(LIBRARIES / "pmix2/share/pmix"),
        "OMPI_MCA_plm_rsh_agent": "false",  # one host, which may have no ssh
    }


class Report:
    def __init__(self, path):
        self.path, self.env, self.failed = path, environment(), []
        path.write_text(f"# Sennit's GPU check\n\n{platform.platform()}, {os.cpu_count()} CPUs\n")

    def stage(self, title, *command, seconds, lines=60):
        """Runs a command for at most `seconds`, and adds the end of what it prints."""
        start, log = time.monotonic(), WORK / "output"
        with log.open("w") as output:
            options = {"env": self.env, "cwd": WORK, "stdout": output, "stderr": output}
            try:
                job = subprocess.Popen(command, start_new_session=True, **options)
                status = job.wait(seconds)
                verdict = "passed" if status == 0 else f"failed with status {status}"
            except subprocess.TimeoutExpired:
                os.killpg(job.pid, signal.SIGTERM)
                verdict = "ran out of time"
            except OSError as error:
                verdict = f"could not start ({error})"
        heading = f"{title}: {verdict}, {time.monotonic() - start:.0f} s"
        said = "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
        with self.path.open("a") as report:
            report.write(f"\n## {heading}\n\n```\n{said}\n```\n")
        print(heading, flush=True)
        if verdict != "passed":
            self.failed.append(title)
        return verdict == "passed"


def ask_gpus(field):
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def build(report, architecture, targets, jobs, seconds):
    settings = {
        "CMAKE_PREFIX_PATH": BUNDLE / "usr",
        "Python_EXECUTABLE": sys.executable,
        "MPI_CXX_HEADER_DIR": OPEN_MPI / "include",
        "MPI_CXX_LIB_NAMES": "mpi",
        "MPI_mpi_LIBRARY": LIBRARIES / "libmpi.so.40",
        "MPI_SKIP_COMPILER_WRAPPER": "ON",
        "SENNIT_ONEDNN": "OFF",  # it is larger than all the rest, and the CPU is only a reference
        "SENNIT_TESTS": "ON",
        "SENNIT_CUDA": "ON",
        "SENNIT_CUDA_ARCHITECTURES": architecture,
    }
    configure = ["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja"]
    configure += [f"-D{name}={value}" for name, value in settings.items()]
    compile_all = ["cmake", "--build", BUILD, "-j", jobs, "--target", "_core", *targets]
    shutil.rmtree(PACKAGE, ignore_errors=True)
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "python/sennit", PACKAGE / "sennit", ignore=built)
    return (
        report.stage("Configure", *configure, seconds=seconds, lines=25)
        and report.stage("Build", *compile_all, seconds=seconds, lines=25)
        and report.stage("Install", "cmake", "--install", BUILD, "--prefix", PACKAGE, seconds=60)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("report", type=Path)
    parser.add_argument("--jobs", default=str(len(os.sched_getaffinity(0))))
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if not arguments.bundle.exists():
        sys.exit(f"{arguments.bundle} is missing; run `make gpu-bundle` where there is a network")
    if not arguments.rehearse and not shutil.which("nvidia-smi"):
        sys.exit("nvidia-smi is missing, so there is no GPU to check; --rehearse needs none")
    shutil.rmtree(BUNDLE, ignore_errors=True)
    BUNDLE.mkdir(parents=True)
    subprocess.run(["tar", "-xzf", arguments.bundle, "-C", BUNDLE], check=True)
    report = Report(arguments.report.absolute())

    if arguments.rehearse:
        architecture, gpus, slower = "90", 2, 10
        suite, targets = "test_cuda", ["harness_plugin", "harness_driver"]
    else:
        report.stage("GPUs", "nvidia-smi", seconds=30)
        architecture, gpus = ask_gpus("compute_cap")[0].replace(".", ""), len(ask_gpus("index"))
        suite, targets, slower = "test_gpu", [], 1
    if build(report, architecture, [suite, "sennit_cuda", *targets], arguments.jobs, 400 * slower):
        tests, python = BUILD / "tests/cuda", [sys.executable, "-u"]
        workload = "qwen2.5-1.5b"
        if arguments.rehearse:
            shutil.copy(tests / "libharness_plugin.so", PACKAGE / "sennit/libsennit_cuda.so")
            report.env["LD_LIBRARY_PATH"] += f"{os.pathsep}{tests}"
            report.env["HARNESS_GPUS"], workload = str(gpus), "tiny"
        runs = [*python, ROOT / "tests/cuda/compare_runs.py"]
        report.stage("Kernels", tests / suite, seconds=90 * slower, lines=200)
        report.stage("One rank against the CPU", *runs, "1", seconds=60 * slower)
        ranks = str(next(count for count in (8, 4, 2) if count <= max(gpus, 2)))
        report.stage(f"{ranks} ranks against the CPU", *runs, ranks, seconds=120 * slower)
        benchmark = [*python, ROOT / "benchmarks/gpu_versus_pytorch.py", workload]
        report.stage("Speed", *benchmark, seconds=270 * slower)
    print(f"The report is {arguments.report}")
    sys.exit(f"Failed: {', '.join(report.failed)}" if report.failed else 0)


if __name__ == "__main__":
    main()
