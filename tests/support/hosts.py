"""Two hosts on one machine: namespaces joined by a veth pair, and a throwaway sshd."""

import os
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

TOOLS = Path(sys.prefix, "openssh")  # unpack-openssh.sh creates this folder.
ADDRESSES = {"host-a": "10.213.0.1", "host-b": "10.213.0.2"}
PORT = 2222
SECRET = "hunter2 'a' \"b\" $c `d` \\n %s\ne"


def watch_until_exit(run, *others):
    """Return the TCP sockets and the command lines of a run, and of the children of `others`."""
    sockets, command_lines, deadline = set(), set(), time.monotonic() + 200
    while run.process.poll() is None and time.monotonic() < deadline:
        for process in [*run.family(), *(c for p in others for c in p.children(recursive=True))]:
            with suppress(psutil.Error):
                command_lines.add(" ".join(process.cmdline()))
                sockets |= {(*c.laddr, c.status) for c in process.net_connections("tcp")}
        time.sleep(0.1)
    return sockets, "\n".join(command_lines)


def require_namespaces():
    if subprocess.run(["unshare", "-nmu", "true"], capture_output=True).returncode:
        pytest.skip("making namespaces needs root")


def _tool(name):
    """Return the shell command that runs an unpacked program with its unpacked libraries."""
    program = next(path for path in TOOLS.glob(f"**/*bin/{name}") if not path.is_symlink())
    libraries = ":".join(map(str, TOOLS.glob("**/lib/*-linux-gnu")))
    return shlex.join(["env", f"LD_LIBRARY_PATH={libraries}", str(program)])


@contextmanager
def _running(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


class TwoHosts:
    """The two hosts share all files except those in `private`."""

    def __init__(self, root, stack):
        self.root, self.private, self.pids = root, root / "private", {}
        self.private.mkdir()
        (root / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items())
        )
        users = Path("/etc/passwd").read_text() + "sshd:x:990:65534::/run/sshd:/bin/false\n"
        (root / "passwd").write_text(users)
        for name in ADDRESSES:
            holder = stack.enter_context(
                _running(["unshare", "-nmu", "sh", "-c", "echo; exec sleep 900"])
            )
            holder.stdout.readline()
            self.pids[name] = holder.pid
        ip = _tool("ip")
        self.shell(
            "host-a", f"{ip} link add host-a type veth peer host-b netns {self.pids['host-b']}"
        )
        for name, address in ADDRESSES.items():
            self.shell(
                name,
                f"hostname {name}; mount --bind {root}/hosts /etc/hosts; {ip} link set lo up; "
                f"{ip} addr add {address}/24 dev {name}; {ip} link set {name} up",
            )
        self._start_sshd(stack)

    def add_common_interface(self):
        """Plain horovodrun needs an interface that has the same name on every host."""
        ip = _tool("ip")
        self.shell("host-a", f"{ip} link add eth0 type veth peer eth0 netns {self.pids['host-b']}")
        for number, name in enumerate(ADDRESSES, 1):
            self.shell(name, f"{ip} addr add 10.213.1.{number}/24 dev eth0; {ip} link set eth0 up")

    def _start_sshd(self, stack):
        root = self.root
        self.shell(
            "host-b",
            f"mount -t tmpfs none {self.private}; mount -t tmpfs none /run; "
            f"mkdir -m 755 /run/sshd; mount --bind {root}/passwd /etc/passwd; "
            f"{_tool('ssh-keygen')} -qN '' -t ed25519 -f {root}/key",
        )
        settings = {
            "ListenAddress": f"{ADDRESSES['host-b']}:{PORT}",
            "HostKey": root / "key",
            "AuthorizedKeysFile": root / "key.pub",
            "StrictModes": "no",
            "PasswordAuthentication": "no",
            "PidFile": root / "sshd.pid",
            **{f"Sshd{p.name[5:].title()}Path": p for p in TOOLS.glob("usr/lib/openssh/sshd-*")},
        }
        (root / "sshd_config").write_text("".join(f"{k} {v}\n" for k, v in settings.items()))
        sshd = f"exec {_tool('sshd')} -D -E {root}/sshd.log -f {root}/sshd_config"
        server = stack.enter_context(_running(self.on("host-b", "sh", "-c", sshd)))
        while not (root / "sshd.pid").exists():
            assert server.poll() is None, (root / "sshd.log").read_text()
            time.sleep(0.05)
        ssh = root / "bin/ssh"
        ssh.parent.mkdir()
        ssh.write_text(f'#!/bin/sh\nexec {_tool("ssh")} -F "$SSH_CONFIG" "$@"\n')
        ssh.chmod(0o755)
        self.sshd = psutil.Process(server.pid)
        self.environment = self.environment_with("accept-new")
        self.flags = ["-p", PORT, "-i", root / "key"]

    def environment_with(self, checking):
        """The environment of a user whose ssh config checks keys this way, and knows no host."""
        config = self.root / f"ssh-{checking}"
        config.write_text(
            f"StrictHostKeyChecking {checking}\nUserKnownHostsFile {config}.known\nLogLevel ERROR\n"
        )
        path = f"{self.root}/bin:{os.environ['PATH']}"
        return os.environ | {"PATH": path, "SSH_CONFIG": str(config)}

    def on(self, host, *command):
        return ["nsenter", "-t", str(self.pids[host]), "-n", "-m", "-u", *map(str, command)]

    def shell(self, host, script):
        return subprocess.check_output(self.on(host, "sh", "-ec", script), text=True)


@contextmanager
def two_hosts(root):
    require_namespaces()
    if not TOOLS.exists():
        pytest.skip("launch/test.sh has not unpacked OpenSSH, for which it needs apt")
    with ExitStack() as stack:
        yield TwoHosts(root, stack)
