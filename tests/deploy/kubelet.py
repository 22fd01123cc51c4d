"""Runs a Pod's containers as local processes, with their own commands, variables and mounts.

Each runs as the pod's user on a read-only root. All share this process's network, which must be a
private one.
"""

import base64
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx

from tests.deploy.tools import run, tool
from tests.support.server import Program, wait_for

_OWN_FOLDERS = {"dev", "proc", "tmp", "cache", "models"}


class Kubelet:
    """`image` has a `folder` and an `env`. The folder `claims/NAME` is the claim of that name."""

    network = "10.77.0."

    def __init__(self, folder, image, secret, stack):
        self.secret = {key: base64.b64decode(value).decode() for key, value in secret.items()}
        self._folder, self._image, self._stack = folder, image, stack
        self._hosts = folder / "hosts"
        self._hosts.write_text("127.0.0.1 localhost\n")
        self._ips = {}

    def start(self, pod):
        """Its containers in order, each once the one before has passed its startup probe."""
        name, spec = pod["metadata"]["name"], pod["spec"]
        ip = self._ips[name] = f"{self.network}{len(self._ips) + 1}"
        run("ip", "address", "add", ip, "dev", "lo", *["nodad"] * (":" in ip))
        with self._hosts.open("a") as hosts:
            domain = f"{spec.get('subdomain')}.{pod['metadata']['namespace']}.svc"
            print(ip, f"{name}.{domain}" * ("hostname" in spec), name, file=hosts)
        started = []
        for container in spec.get("initContainers", []) + spec["containers"]:
            if started:
                wait_for(lambda: self.probe(started[-1], "startupProbe"), "a sidecar")
            env = self._environment(pod, container)
            sandbox = self._sandbox(pod, container, env)
            command = [_expand(word, env) for word in container["command"] + container["args"]]
            program = self._stack.enter_context(Program(*sandbox, *command))
            program.container, program.sandbox, program.ip = container, sandbox, ip
            started.append(program)
        return started

    def probe(self, program, kind):
        assert program.process.poll() is None, "the container has ended"
        probe = program.container[kind]
        if "exec" in probe:
            command = [*program.sandbox, *probe["exec"]["command"]]
            return subprocess.run(command, capture_output=True).returncode == 0
        with suppress(OSError, httpx.TransportError):
            if "tcpSocket" in probe:
                with socket.create_connection((program.ip, probe["tcpSocket"]["port"])):
                    return True
            ports = {each["name"]: each["containerPort"] for each in program.container["ports"]}
            url = base_url(program, ports[probe["httpGet"]["port"]]) + probe["httpGet"]["path"]
            return httpx.get(url, trust_env=False).is_success
        return False

    def _environment(self, pod, container):
        fields = {f"metadata.labels['{k}']": v for k, v in pod["metadata"]["labels"].items()}
        fields["status.podIP"] = self._ips[pod["metadata"]["name"]]
        env = {}
        for variable in container["env"]:
            match variable:
                case {"name": name, "value": value}:
                    env[name] = _expand(value, env)
                case {"name": name, "valueFrom": {"fieldRef": field}}:
                    env[name] = fields[field["fieldPath"]]
                case {"name": name, "valueFrom": {"secretKeyRef": source}}:
                    if source["key"] in self.secret or not source.get("optional"):
                        env[name] = self.secret[source["key"]]
        return self._image["env"] | env

    def _sandbox(self, pod, container, env):
        name, spec = pod["metadata"]["name"], pod["spec"]
        user = spec["securityContext"]
        words = [tool("bwrap"), "--unshare-user", "--unshare-uts", "--hostname", name, "--clearenv"]
        words += ["--uid", user["runAsUser"], "--gid", user["runAsGroup"]]
        words += ["--dev", "/dev", "--bind", "/proc", "/proc"]
        for path in Path("/").iterdir():
            if path.name not in _OWN_FOLDERS and path.is_dir():
                words += ["--ro-bind", path, path]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            if claim := volumes[mount["name"]].get("persistentVolumeClaim"):
                source = self._folder / "claims" / claim["claimName"]
            else:
                source = self._folder / name / mount["name"]
                source.mkdir(parents=True, exist_ok=True)
            words += [
                "--ro-bind" if mount.get("readOnly") else "--bind",
                source,
                mount["mountPath"],
            ]
        words += ["--ro-bind", self._image["folder"], self._image["folder"]]
        words += ["--ro-bind", self._hosts, "/etc/hosts", "--remount-ro", "/", "--chdir", "/cache"]
        for variable in env.items():
            words += ["--setenv", *variable]
        return list(map(str, words))


def base_url(program, port):
    return str(httpx.URL(scheme="http", host=program.ip, port=port))


def _expand(text, env):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda match: env[match[1]] if match[1] else "$", text)
