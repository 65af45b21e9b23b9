"""A cluster's own certificate authority, keys and tokens."""

import base64
import datetime
import ipaddress
import secrets
from collections.abc import Sequence
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import NameOID

ADMINS = "system:masters"


class Credentials:
    """Writes `ca.crt`, `service-accounts.key`, `tokens.csv` and what is issued into one folder."""

    def __init__(self, folder: Path, cluster: str) -> None:
        self.folder, self._cluster = folder, cluster
        folder.mkdir()
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"oarlock {cluster}")])
        signs_certificates = x509.KeyUsage(True, False, False, False, False, True, False, False, False)
        authority = self._certificate(self._name, self._key, x509.BasicConstraints(True, 0), signs_certificates)
        (folder / "ca.crt").write_bytes(authority)
        _write_key(folder / "service-accounts.key", rsa.generate_private_key(65537, 2048))

    def issue(
        self, name: str, *, addresses: Sequence[str] = (), hosts: Sequence[str] = (), group: str = "oarlock"
    ) -> None:
        """Write NAME.crt and NAME.key."""
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name(
            [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group), x509.NameAttribute(NameOID.COMMON_NAME, name)]
        )
        names: list[x509.GeneralName] = [x509.DNSName(host) for host in [name, *hosts]]
        names += [x509.IPAddress(ipaddress.ip_address(address)) for address in addresses]
        (self.folder / f"{name}.crt").write_bytes(self._certificate(subject, key, x509.SubjectAlternativeName(names)))
        _write_key(self.folder / f"{name}.key", key)

    def add_user(self, kubeconfig: Path, server: str, user: str, group: str = ADMINS) -> None:
        """The API server reads the tokens once, so add every user before it starts."""
        token = secrets.token_hex(16)
        with (self.folder / "tokens.csv").open("a") as tokens:
            tokens.write(f"{token},{user},{user},{group}\n")
        authority = base64.b64encode((self.folder / "ca.crt").read_bytes()).decode()
        name = self._cluster
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": {"server": server, "certificate-authority-data": authority}}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        }
        kubeconfig.touch(0o600)
        kubeconfig.write_text(yaml.safe_dump(config))

    def _certificate(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *uses: x509.ExtensionType) -> bytes:
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(hours=1),
            not_valid_after=now + datetime.timedelta(days=365),
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
            *uses,
        ):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey) -> None:
    traditional = serialization.PrivateFormat.TraditionalOpenSSL
    path.write_bytes(key.private_bytes(serialization.Encoding.PEM, traditional, serialization.NoEncryption()))
