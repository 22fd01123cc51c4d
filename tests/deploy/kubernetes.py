"""A control plane on loopback. It has no nodes, so pods are admitted and then stay pending."""

import json
import os
import secrets
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

from tests.deploy.tools import CHART, Refused, free_ports, run, tool
from tests.support.server import Program, wait_for


class Kubernetes:
    def __init__(self, config):
        self._env = os.environ | {"KUBECONFIG": str(config), "HOME": str(config.parent)}
        self._numbers = count()

    def kubectl(self, *arguments, **options):
        return run("kubectl", *arguments, env=self._env, **options)

    def helm(self, *arguments):
        return run("helm", *arguments, env=self._env)

    def create(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("create", "-f-", input=json.dumps(listed))

    def is_ready(self):
        with suppress(Refused):
            return self.kubectl("get", "--raw", "/readyz")

    def release(self, example):
        """A release to come, in a namespace of its own under the `restricted` level."""
        name = f"test-{next(self._numbers)}"
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        metadata = {"name": name, "labels": labels}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return Release(self, name, CHART / "examples" / f"{example}.yaml")


class Release:
    def __init__(self, cluster, namespace, values):
        self._cluster = cluster
        self._namespace = f"--namespace={namespace}"
        self._chart = ("llm", CHART, self._namespace, "--values", values)

    def helm(self, verb, *flags):
        return self._cluster.helm(verb, *self._chart, *flags)

    def kubectl(self, *arguments, **options):
        return self._cluster.kubectl(self._namespace, *arguments, **options)

    def get(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--output=json"))["items"]

    def secret(self):
        return json.loads(self.kubectl("get", "secret/llm-shardline", "--output=json"))["data"]

    def pods(self):
        """Waits until every pod has passed admission."""
        wanted = sum(each["spec"]["replicas"] for each in self.get("deployments,statefulsets"))
        return wait_for(lambda: len(pods := self.get("pods")) == wanted and pods, "the pods", 60)


@contextmanager
def control_plane(folder):
    client, peer, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    token, key, config = secrets.token_hex(16), folder / "accounts.key", folder / "config"
    run("openssl", "genrsa", "-out", key, 2048)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://{api}", "certificate-authority": f"{folder}/apiserver.crt"}
    settings = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    config.write_text(json.dumps(settings))
    config.chmod(0o600)
    cluster = Kubernetes(config)

    with ExitStack() as stack:

        def start(name, **flags):
            words = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
            program = stack.enter_context(Program(tool(name), *words))
            stack.callback(program.process.kill)  # nothing here is worth a slow, orderly exit

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=f"http://{client}",
            advertise_client_urls=f"http://{client}",
            listen_peer_urls=f"http://{peer}",
        )
        start(
            "kube-apiserver",
            etcd_servers=f"http://{client}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=api.partition(":")[2],
            endpoint_reconciler_type="none",
            cert_dir=folder,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.0.0.0/24",
            service_account_issuer="https://localhost",
            service_account_key_file=key,
            service_account_signing_key_file=key,
        )
        wait_for(cluster.is_ready, "the API server")
        start(
            "kube-controller-manager",
            kubeconfig=config,
            leader_elect="false",
            secure_port=0,
            controllers="deployment,replicaset,statefulset,serviceaccount",
        )
        runtime = {"kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}
        cluster.create(
            {"apiVersion": "node.k8s.io/v1", **runtime},
            *map(_operator_kind, ("ServiceMonitor", "PrometheusRule")),
        )
        cluster.kubectl("wait", "--for=condition=Established", "--all", "crd")
        yield cluster


def _operator_kind(kind):
    """Stands in for a definition of the Prometheus Operator's, and takes any content."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
