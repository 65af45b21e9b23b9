"""Building the project's Dockerfiles with buildah, into archives that nodes import."""

import json
import resource
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from oarlock.localcluster import base_images, cpu_vllm, environment, programs, project
from oarlock.localcluster.cache import cached, digest
from oarlock.localcluster.commands import run
from oarlock.localcluster.node_config import SANDBOX_IMAGE
from oarlock.localcluster.paths import cache_root

# buildah keeps caches and locks under /var/lib and /run. It gets empty ones, and no network.
ISOLATED = [
    "unshare",
    "--mount",
    "--net",
    "sh",
    "-ec",
    'for d in /run /var/lib; do mount -t tmpfs - $d; done; exec "$@"',
    "-",
]
KEEP_UNUSED_SECONDS = 24 * 3600


def archives() -> list[Path]:
    """The images for the sources as they are now."""
    recipe = [Path(str(module.__file__)).read_bytes() for module in (base_images, cpu_vllm)]
    bases = cached("bases", digest(environment.prepare(), recipe), "Building the base images", _build_bases)
    context = project.build_context()
    images = cached(
        "images", digest(bases.name, context), "Building Oarlock's images", lambda to: _build_images(bases, context, to)
    )
    _forget_unused(keep=[bases, images])
    return [bases / "sandbox.tar", *sorted(images.glob("*.tar"))]


def _build_bases(target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        context = Path(scratch)
        base_images.write_context(context)
        run(["chmod", "-R", "go+rX", *context.iterdir()])
        run(["chmod", "1777", context / "base/tmp", context / "base/var/tmp"])
        for stage, name in (("sandbox", SANDBOX_IMAGE), ("base", "base:1"), ("vllm-base", "vllm-base:1")):
            _build(context, target / f"{stage}.tar", name, f"--target={stage}")


def _build_images(bases: Path, files: dict[str, bytes], target: Path) -> None:
    mounts = [f"--volume={source}:{place}:ro" for place, source in environment.mounts().items()]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        context = Path(scratch)
        for name, content in files.items():
            (context / name).parent.mkdir(parents=True, exist_ok=True)
            (context / name).write_bytes(content)

        def build(image: str) -> None:
            base = bases / ("vllm-base.tar" if image == "vllm" else "base.tar")
            options = [f"--file={context / project.DOCKERFILES[image]}", f"--build-arg=BASE=docker-archive:{base}"]
            _build(context, target / f"{image}.tar", project.image_references()[image], *options, *mounts)

        list(pool.map(build, project.DOCKERFILES))


def _build(context: Path, archive: Path, name: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        policy = Path(scratch, "policy.json")
        policy.write_text('{"default": [{"type": "insecureAcceptAnything"}]}')  # every image is one built here
        # buildah insists on finding its network helper, though a build in a chroot never runs it.
        Path(scratch, "netavark").symlink_to("/bin/false")
        settings = Path(scratch, "containers.conf")
        settings.write_text(f"[engine]\nhelper_binaries_dir = [{json.dumps(scratch)}]\n")
        storage = [f"--root={scratch}/root", f"--runroot={scratch}/run", "--storage-driver=vfs"]
        build = ["build", "--isolation=chroot", "--format=docker", f"--signature-policy={policy}", *options]
        # It would raise these limits, which root may not do everywhere.
        for limit, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
            build.append("--ulimit={}={}:{}".format(limit, *resource.getrlimit(kind)))
        buildah = programs.node() / "bin/buildah"
        run(
            [*ISOLATED, buildah, *storage, *build, f"--tag=docker-archive:{archive}:{name}", context],
            env={"TMPDIR": scratch, "CONTAINERS_CONF": str(settings)},
        )


def _forget_unused(keep: list[Path]) -> None:
    for folder in keep:
        folder.touch()
    for folder in [*cache_root().glob("images-*"), *cache_root().glob("bases-*")]:
        if time.time() - folder.stat().st_mtime > KEEP_UNUSED_SECONDS:
            (folder / ".complete").unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
