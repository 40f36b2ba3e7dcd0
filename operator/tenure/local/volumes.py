"""Directories in place of a pod's volumes, and the paths that lead to them.

Only root could mount them where the manifest says. So each path at or below a `mountPath` is replaced instead, wherever
the manifest gives it as a whole value.
"""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from tenure.controller.admission.pods import Container

Stored = Mapping[str, Mapping[str, bytes]]  # the ConfigMaps or the Secrets in the user's files, by name and key

VARIABLE = "TENURE_VOLUMES"  # holds the directory with a member's own volumes
_OWN = "\0"  # stands for that directory; no argument can hold it
_PATH = re.compile(r"(-[-\w.]+=)?(/.*)", re.DOTALL)  # alone, or as in --dir=/data


class Volumes:
    """Each member has a directory of its own for a volume. One from a ConfigMap or a Secret is the same for all."""

    def __init__(self, root: Path, volumes: Sequence[Mapping[str, Any]], config_maps: Stored, secrets: Stored) -> None:
        """Raises ValueError."""
        self._root = root
        self._shared: set[str] = set()
        for volume in volumes:
            sources = (volume.get("projected") or {}).get("sources") or [volume]
            mode = (volume.get("projected") or {}).get("defaultMode", 0o644)
            for source in sources:
                for field, kind, stored in (("configMap", "ConfigMap", config_maps), ("secret", "Secret", secrets)):
                    if field in source:
                        self._fill(volume["name"], kind, {"defaultMode": mode} | source[field], stored)

    def _fill(self, volume: str, kind: str, source: Mapping[str, Any], stored: Stored) -> None:
        self._shared.add(volume)
        directory = _inside(self._root / "shared", volume)
        directory.mkdir(parents=True, exist_ok=True)
        for path, data, mode in _files(kind, source, stored):
            (file := _inside(directory, path)).parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            file.write_bytes(data)
            file.chmod(mode & 0o777)

    def of(self, member: str) -> Path:
        return self._root / member

    def prepare(self, member: str, container: Container) -> None:
        """Makes the directories that the container mounts."""
        for mount in container.get("volumeMounts") or ():
            if mount["name"] not in self._shared:
                _inside(self.of(member), mount["name"], mount.get("subPath", "")).mkdir(parents=True, exist_ok=True)

    def wipe(self, member: str) -> None:
        shutil.rmtree(self.of(member), ignore_errors=True)

    def local(self, text: str, container: Container, member: str) -> str:
        """`text` as it is, unless it is a path in one of the container's volumes."""
        return self._replaced(text, container).replace(_OWN, str(self.of(member)))

    def command_for_all(self, command: Sequence[str], container: Container) -> tuple[str, ...]:
        """A command that is the same for all members, as the roster needs, though it names each one's own volumes."""
        arguments = [self._replaced(each, container).split(_OWN) for each in command]
        pieces = [piece for argument in arguments for piece in argument]
        if len(pieces) == len(command):
            return tuple(pieces)
        # The script holds only numbers. The user's text stays in its arguments, where no shell reads it.
        numbers = iter(range(1, len(pieces) + 1))
        words = (f"${{{VARIABLE}}}".join(f"${{{next(numbers)}}}" for _ in argument) for argument in arguments)
        return "/bin/sh", "-c", "exec " + " ".join(f'"{word}"' for word in words), "sh", *pieces

    def _replaced(self, text: str, container: Container) -> str:
        if not (found := _PATH.fullmatch(text)):
            return text
        mounts = [each for each in container.get("volumeMounts") or () if _is_below(found[2], each["mountPath"])]
        if not mounts:
            return text
        mount = max(mounts, key=lambda each: len(each["mountPath"]))
        top = self._root / "shared" if mount["name"] in self._shared else _OWN
        inside = PurePosixPath(mount["name"], mount.get("subPath", ""))
        return f"{found[1] or ''}{top}/{inside}{found[2].removeprefix(mount['mountPath'].rstrip('/'))}"


def _is_below(path: str, mount_path: str) -> bool:
    return f"{path}/".startswith(f"{mount_path.rstrip('/')}/")


def _inside(directory: Path, *names: str) -> Path:
    for name in names:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ValueError(f"the path {name!r} of a volume must be relative, and hold no '..'")
    return directory.joinpath(*names)


def _files(kind: str, source: Mapping[str, Any], stored: Stored) -> Iterator[tuple[str, bytes, int]]:
    name = source.get("name") or source.get("secretName")
    values = stored.get(str(name))
    if values is None and not source.get("optional"):
        raise ValueError(f"the pods mount the {kind} {name}, which is not in the files")
    for item in source.get("items") or [{"key": key, "path": key} for key in values or ()]:
        if values and item["key"] in values:
            yield item["path"], values[item["key"]], item.get("mode", source["defaultMode"])
        elif not source.get("optional"):
            raise ValueError(f"the pods mount the key {item['key']} of the {kind} {name}, which has no such key")
