"""Runs a command as root on Debian's kernel under QEMU, and exits with its status.

The guest has no network card. It sees the host's files, and keeps what it writes in its own memory.
The first run fetches the kernel and QEMU into build/guest, which needs apt-get but not root.
"""

import argparse
import fcntl
import lzma
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build/guest"
BOOT_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay")


class Machine(NamedTuple):
    package: str
    emulator: str
    console: str


# By Debian's name of the architecture. A plain processor is quicker to emulate than the newest.
MACHINES = {
    "amd64": Machine("qemu-system-x86", "qemu-system-x86_64 -cpu Nehalem", "ttyS0"),
    "arm64": Machine("qemu-system-arm", "qemu-system-aarch64 -M virt -cpu neoverse-n1", "ttyAMA0"),
}


def unpacked(folder, *packages, options=()):
    if not (folder / "stamp").exists():
        subprocess.run(["sh", HERE / "unpack.sh", *options, folder, *packages], check=True)
        (folder / "stamp").touch()
    return folder


def environment_for(tools):
    """Lets the programs that are unpacked in `tools` find one another and their libraries."""
    libraries = [*tools.glob("usr/lib/*-linux-gnu"), *tools.glob("lib/*-linux-gnu")]
    programs = [tools / name for name in ("usr/bin", "usr/sbin", "bin", "sbin")]
    return os.environ | {
        "PATH": os.pathsep.join([*map(str, programs), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "QEMU_MODULE_DIR": str(libraries[0] / "qemu"),
    }


def make_initrd(kernel, folders, job, environment):
    def kmod(*command):  # kmod chooses what to do by the name under which it is run
        return subprocess.check_output(command, executable="kmod", env=environment, text=True)

    (modules,) = kernel.glob("lib/modules/*")
    if not (modules / "modules.dep").exists():
        kmod("depmod", "-b", kernel, modules.name)
    tree = job / "initrd"
    for name in ("bin", "dev", "proc", "modules", "layers"):
        (tree / name).mkdir(parents=True)
    shutil.copy(kernel / "bin/busybox", tree / "bin")
    shutil.copy(HERE / "init", tree)
    (tree / "folders").write_text("".join(f"{folder}\n" for folder in folders))
    plan = kmod("modprobe", "-d", kernel, "-S", modules.name, "-a", "-D", *BOOT_MODULES)
    paths = [Path(line.split()[1]) for line in plan.splitlines() if line.startswith("insmod")]
    for number, path in enumerate(dict.fromkeys(paths)):
        code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
        (tree / f"modules/{number:02}.ko").write_bytes(code)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    command = ["cpio", "--quiet", "--create", "--format=newc", "--file", job / "initrd.cpio"]
    subprocess.run(command, input=names, text=True, cwd=tree, env=environment, check=True)
    return job / "initrd.cpio"


def write_script(job, variables, command):
    variables = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=/root", "LANG=C.UTF-8", *variables]
    program = shlex.quote(command[0])
    (job / "script").write_text(
        f"export {shlex.join(variables)}\n"
        'export PATH="$PATH:/run/guest/bin"\n'
        f"cd {shlex.quote(os.getcwd())} || exit\n"
        # Given a bare name, BusyBox's shell would prefer its own version of the program.
        f"program=$(which {program}) || {{ echo {program}: not found; exit 127; }}\n"
        f'exec "$program" {shlex.join(command[1:])}\n'
    )


def share(tag, folder, writable=False):
    path = str(folder).replace(",", ",,")
    access = "" if writable else ",readonly=on"
    options = f"local,path={path},mount_tag={tag},security_model=none,multidevs=remap{access}"
    return "-virtfs", options


def run(arguments, job):
    machine, home = MACHINES[arguments.arch], BUILD / arguments.arch
    image = arguments.kernel or f"linux-image-{arguments.arch}"
    shared = [folder.resolve() for folder in arguments.share]
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:  # `make -j` starts guests together
        fcntl.flock(lock, fcntl.LOCK_EX)
        tools = unpacked(home / "tools", "--with-dependencies", machine.package, "kmod", "cpio")
        kernel = unpacked(home / image, image, "busybox-static", options=("-a", arguments.arch))
        environment = environment_for(tools)
        initrd = make_initrd(kernel, ["/", *shared], job, environment)
    shutil.copy(kernel / "bin/busybox", job)
    write_script(job, arguments.env, arguments.command)
    job.chmod(0o755)

    command = [*machine.emulator.split(), "-accel", "tcg,thread=multi"]
    command += ["-smp", str(arguments.cores), "-m", str(arguments.memory)]
    command += ["-L", tools / "usr/share/qemu", "-L", tools / "usr/share/seabios"]
    command += ["-nic", "none", "-nodefaults", "-display", "none", "-no-reboot"]
    command += ["-kernel", next(kernel.glob("boot/vmlinuz-*")), "-initrd", initrd]
    command += ["-append", f"console={machine.console} quiet panic=-1 mitigations=off tsc=reliable"]
    command += ["-serial", f"file:{job}/console", "-chardev", "stdio,id=output,signal=off"]
    command += ["-device", "virtio-serial-pci", "-device", "virtserialport,chardev=output"]
    command += [*share("job", job, writable=True), *share("modules", kernel / "lib/modules")]
    for number, folder in enumerate([arguments.root.resolve(), *shared]):
        command += share(f"folder{number}", folder)
    # QEMU disconnects the guest's output once its own input ends, so that is a pipe left open.
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as qemu:
        try:
            qemu.wait(arguments.timeout)
            return int((job / "status").read_text())
        except subprocess.TimeoutExpired:
            trouble = f"The guest was still running after {arguments.timeout:g} s"
        except FileNotFoundError:
            trouble = "The guest stopped before the command had ended"
        finally:
            qemu.kill()
    return f"{trouble}. Its console:\n{(job / 'console').read_text(errors='replace')}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--arch", choices=MACHINES, default="amd64")
    add("--kernel", metavar="PACKAGE", help="default: Debian's current kernel")
    add("--root", type=Path, default=Path("/"), help="the guest's root; default: the host's")
    add("--share", type=Path, action="append", default=[], help="a folder to add, at the same path")
    add("--env", action="append", default=[], metavar="NAME=VALUE")
    add("--cores", type=int, default=2)
    add("--memory", type=int, default=4096, metavar="MIB")
    add("--timeout", type=float, default=3600, metavar="SECONDS")
    add("command", nargs="+", help="it runs in the current folder; put -- before it")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that QEMU ends too
    with tempfile.TemporaryDirectory(prefix="pinwire-guest-") as job:
        return run(arguments, Path(job))


if __name__ == "__main__":
    sys.exit(main())
