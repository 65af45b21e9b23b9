"""Where the API server is and who we are to it, as the `kubernetes` client reads them."""

import os
import ssl
import time
from pathlib import Path

import aiohttp
from kubernetes import config
from kubernetes.client import Configuration

_CREDENTIAL_SECONDS = 5


class ConnectionSetupError(Exception):
    pass


class Connection:
    def __init__(self, configuration: Configuration, namespace: str) -> None:
        self.configuration = configuration
        self.namespace = namespace  # the one that kubectl would use
        self._credentials: dict[str, str] = {}
        self._credentials_until = 0.0

    @classmethod
    def load(cls, kubeconfig: Path | None = None, context: str | None = None) -> "Connection":
        """Follows kubectl: the given file, `KUBECONFIG`, `~/.kube/config`, or else the pod's service account."""
        configuration = Configuration()
        file = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
        has_file = any(Path(part).expanduser().exists() for part in file.split(os.pathsep))
        try:
            if not has_file and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration)
                return cls(configuration, "default")
            config.load_kube_config(file, context, configuration, persist_config=False)
            contexts, current = config.list_kube_config_contexts(file)
        except config.ConfigException as error:
            raise ConnectionSetupError(f"cannot use the kubeconfig {file}: {error}") from error
        chosen = next((each for each in contexts if each["name"] == context), current)
        return cls(configuration, chosen["context"].get("namespace", "default"))

    @property
    def server(self) -> str:
        return str(self.configuration.host).rstrip("/")

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self.tls(), keepalive_timeout=60),
            headers={"User-Agent": "oarlock"},
            proxy=self.configuration.proxy,
            middlewares=(self._authenticate,),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def tls(self) -> ssl.SSLContext:
        settings = self.configuration
        tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
        if not settings.verify_ssl:
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
        if settings.cert_file:
            tls.load_cert_chain(settings.cert_file, settings.key_file)
        return tls

    async def _authenticate(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if time.monotonic() >= self._credentials_until:  # tokens rotate, and asking costs as much as a request
            self._credentials = {each["key"]: each["value"] for each in self.configuration.auth_settings().values()}
            self._credentials_until = time.monotonic() + _CREDENTIAL_SECONDS
        request.headers.update(self._credentials)
        request.server_hostname = self.configuration.tls_server_name
        return await send(request)
