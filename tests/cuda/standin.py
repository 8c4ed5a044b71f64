"""Builds stand-ins for the NVIDIA libraries that the PyTorch of this environment needs, in PREFIX/standin.

The driver, the runtime and NVML are driver.c, runtime.c and nvml.c. Every other function that PyTorch imports
returns 0.
"""

import collections
import pathlib
import re
import subprocess
import sys
import sysconfig

HERE = pathlib.Path(__file__).parent
PACKAGES = pathlib.Path(sysconfig.get_path("purelib"))
OUT = pathlib.Path(sys.prefix) / "standin"
DRIVER = "libcuda.so.1"
NVML = "libnvidia-ml.so.1"
NVIDIA = re.compile(r"lib(cu|nv|nccl)")

# What PyTorch looks up by name.
LOOKED_UP = {
    DRIVER: """cuInit cuMemAddressFree cuMemSetAccess cuGetErrorString cuMemExportToShareableHandle
        cuMemImportFromShareableHandle""",
    NVML: """nvmlDeviceGetHandleByPciBusId_v2 nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetGpuFabricInfoV
        nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlSystemGetCudaDriverVersion_v2""",
}

# PyTorch insists that this finds an algorithm.
HEURISTIC = "cublasLtMatmulAlgoGetHeuristic"
FINDS_ONE = (
    f"int {HEURISTIC}({', '.join(f'long a{n}' for n in range(9))}, int *found) {{ return *found = 1, 0; }}"
)


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def imports():
    """By library, each symbol's version. Those with no version go to the driver, which all others load."""
    needed = collections.defaultdict(
        dict, {home: dict.fromkeys(it.split()) for home, it in LOOKED_UP.items()}
    )
    for library in (PACKAGES / "torch").rglob("*.so"):
        headers = run("objdump", "--private-headers", library)
        for name in filter(NVIDIA.match, re.findall(r"NEEDED +(\S+)", headers)):
            needed.setdefault(name, {})
        homes = {}
        for home, versions in re.findall(r"required from (\S+):\n((?:    0x.*\n)+)", headers):
            homes.update({line.split()[-1]: home for line in versions.splitlines()})
        for symbol in run("nm", "--dynamic", "--undefined-only", "--just-symbols", library).split():
            name, _, version = symbol.partition("@")
            if NVIDIA.match(homes.get(version, "")):
                needed[homes[version]][name] = version
            elif not version and re.match(r"cu[a-zA-Z]|nv|p?nccl", name):
                needed[DRIVER][name] = None
    return needed


def build(soname, symbols):
    stubs = [
        FINDS_ONE if name == HEURISTIC else f"__attribute__((weak)) long {name}() {{ return 0; }}"
        for name in symbols
    ]
    (OUT / "stubs.c").write_text("\n".join(stubs))
    flags = [] if soname in LOOKED_UP else ["-Wl,--no-as-needed,-rpath,$ORIGIN", OUT / DRIVER]
    if soname in LOOKED_UP:
        flags += [HERE / ("driver.c" if soname == DRIVER else "nvml.c")]
    if soname.startswith("libcudart"):
        flags += [HERE / "runtime.c", *(f"-I{folder}" for folder in PACKAGES.glob("nvidia/*/include"))]
    versions = sorted(set(filter(None, symbols.values())))
    if versions:
        names = {
            version: "".join(f"{it};" for it in symbols if symbols[it] == version) for version in versions
        }
        (OUT / "versions").write_text(
            "".join(f"{version} {{ global: {names[version]} }};" for version in versions)
        )
        flags += [f"-Wl,--version-script={OUT / 'versions'}"]
    run(
        "cc",
        "-O2",
        "-g",
        "-shared",
        "-fPIC",
        f"-Wl,-soname,{soname}",
        "-o",
        OUT / soname,
        OUT / "stubs.c",
        *flags,
    )


OUT.mkdir(exist_ok=True)
for soname, symbols in imports().items():
    build(soname, symbols)
# PyTorch would load the real runtime from here. The tests need it elsewhere.
for real in PACKAGES.glob("nvidia/*/lib"):
    real.rename(pathlib.Path(sys.prefix) / f"real-{real.parent.name}")
