"""Runs the services of docker-compose.yml as virtual hosts, each with a private network, /tmp, home and host name."""

import os
import shlex
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

REPOSITORY_ROOT = Path(__file__).parents[1]
SERVICES = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())["services"]
ADDRESSES = {"head": "10.77.0.1", "server": "10.77.0.2", "worker1": "10.77.0.3", "worker2": "10.77.0.4"}
SERVER_ADDRESS_FOR_LAPTOP = "10.78.0.1"

_LAPTOP_ADDRESS = "10.78.0.2"
_LAPTOP_SERVICE = {"volumes": ["laptop:/srv/laptop"], "environment": {}}
_INHERITED_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH")


def run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def get_service(host):
    return _LAPTOP_SERVICE if host == "laptop" else SERVICES[host.rstrip("12")]


class VirtualHosts:
    """The hosts of `ADDRESSES` share a bridge. The laptop has a link to the server only.

    `directory` holds the volumes, and a log of each host's output.
    """

    def __init__(self, directory):
        self.directory = directory
        self._namespace_prefix = f"gg{uuid.uuid4().hex[:6]}-"
        self._hosts = ["switch", "laptop", *ADDRESSES]
        self._service_processes = {}

    def create_network(self):
        entries = ["127.0.0.1 localhost", *(f"{address} {host}" for host, address in ADDRESSES.items())]
        (self.directory / "hosts").write_text("\n".join(entries) + "\n")
        for host in self._hosts:
            run_ip("netns", "add", self._get_namespace(host))
            self._run_ip_on(host, "link set lo up")
        self._run_ip_on("switch", "link add switch up type bridge")
        for host, address in ADDRESSES.items():
            self._add_link("switch", host, address)
            self._run_ip_on("switch", f"link set {host} master switch")
        self._add_link("server", "laptop", _LAPTOP_ADDRESS)
        self._run_ip_on("server", f"address add {SERVER_ADDRESS_FOR_LAPTOP}/24 dev laptop")

    def close(self):
        for host in list(self._service_processes):
            self.kill_host(host)
        for host in self._hosts:
            with suppress(subprocess.CalledProcessError):
                run_ip("netns", "delete", self._get_namespace(host))

    def start_service(self, host, *extra_arguments):
        command, environment = self._wrap_command(host, [*get_service(host)["command"], *extra_arguments])
        with self.get_log_path(host).open("a") as log:
            self._service_processes[host] = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def get_log_path(self, host):
        return self.directory / f"{host}.log"

    def kill_host(self, host):
        """Simulate a power failure: kill every process in the host's namespace."""
        listing = subprocess.run(["ip", "netns", "pids", self._get_namespace(host)], capture_output=True, text=True)
        for pid in listing.stdout.split():
            with suppress(psutil.Error):
                psutil.Process(int(pid)).kill()
        self._service_processes.pop(host).wait()

    def is_healthy(self, host):
        """Run the health check of docker-compose.yml."""
        return self.run_command(host, get_service(host)["healthcheck"]["test"][1:]).returncode == 0

    def run_command(self, host, command, **variables):
        command, environment = self._wrap_command(host, command)
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True)

    def _wrap_command(self, host, command):
        """Return a command that runs `command` in the host's namespaces, and its environment."""
        mounts = self._list_mounts(host)
        script = ["mount -t tmpfs none /srv", f"mount --bind {self.directory}/hosts /etc/hosts", f"hostname {host}"]
        # The sources may lie under /tmp, so they are mounted elsewhere before /tmp is replaced.
        for index, (source, _) in enumerate(mounts):
            source.mkdir(exist_ok=True)
            script.append(f"mount --mkdir --rbind {source} /srv/.{index}")
        script += ["mount -t tmpfs none /tmp", "mount -t tmpfs none /dev/shm", "cd /srv"]
        script += [f"mount --mkdir --move /srv/.{index} {target}" for index, (_, target) in enumerate(mounts)]
        script.append(f"exec {shlex.join(map(str, command))}")

        environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": "/srv/home"}
        unshare = ["ip", "netns", "exec", self._get_namespace(host), "unshare", "--mount", "--uts", "sh", "-ec"]
        return [*unshare, "\n".join(script)], environment | get_service(host)["environment"]

    def _list_mounts(self, host):
        """Return (source, target) for the service's volumes, and for the code that its image would contain."""
        volumes = (volume.split(":") for volume in get_service(host)["volumes"])
        code_paths = [REPOSITORY_ROOT, Path(sys.prefix)]
        return [
            *((self.directory / source, target) for source, target, *_ in volumes),
            *((path, path) for path in code_paths if path.is_relative_to("/tmp")),
        ]

    def _get_namespace(self, host):
        return self._namespace_prefix + host

    def _run_ip_on(self, host, command):
        run_ip("-n", self._get_namespace(host), *command.split())

    def _add_link(self, host, peer, peer_address):
        self._run_ip_on(host, f"link add {peer} up type veth peer name eth0 netns {self._get_namespace(peer)}")
        self._run_ip_on(peer, f"address add {peer_address}/24 dev eth0")
        self._run_ip_on(peer, "link set eth0 up")
