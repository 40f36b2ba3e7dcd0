"""`python -m tenure.runner.bundle DIRECTORY`: the init container's job of copying the runner into a pod's volume.

The copy needs nothing from the image that it will run in. It holds what this process has loaded once it has imported
the runner: the interpreter, its loader and libraries, and the modules. So it suits any build of Python on glibc.
"""

import ctypes
import marshal
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from importlib.util import MAGIC_NUMBER

import tenure.runner.__main__  # noqa: F401
from tenure.common.runner_protocol import INTERPRETER, LAUNCHER, LIBRARIES, LOADER
from tenure.runner import launcher

_MODULES = "modules"
_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    """An entry in the loader's list of shared objects; see dlinfo(3)."""

    _fields_ = (("base", ctypes.c_void_p), ("name", ctypes.c_char_p), ("_", ctypes.c_void_p), ("next", ctypes.c_void_p))


def files() -> Iterator[tuple[str, bytes]]:
    """Each file's path in the volume, and its content."""
    yield LAUNCHER, launcher.program(os.uname().machine)
    yield INTERPRETER, _read(sys.executable)
    yield f"{INTERPRETER}._pth", f"../{_MODULES}\n".encode()  # the whole of `sys.path`
    extensions = set()
    for name, module in list(sys.modules.items()):
        loader = getattr(module, "__loader__", None)
        if isinstance(loader, ExtensionFileLoader):
            extensions.add(loader.path)
            yield f"{_MODULES}/{os.path.basename(loader.path)}", _read(loader.path)
        elif isinstance(loader, SourceFileLoader) and loader.name == name:
            path = name.replace(".", "/") + ("/__init__" if loader.is_package(name) else "")
            yield f"{_MODULES}/{path}.pyc", MAGIC_NUMBER + bytes(12) + marshal.dumps(loader.get_code(name))
    for path in _shared_objects():
        if "/" in path and path not in extensions:
            name = os.path.basename(path)
            yield LOADER if name.startswith("ld-linux") else f"{LIBRARIES}/{name}", _read(path)


def _shared_objects() -> Iterator[str]:
    """Their paths, which end in the names that they were asked for by. /proc has only the targets of those links."""
    this, entry = ctypes.CDLL(None), ctypes.c_void_p()
    this.dlinfo(ctypes.c_void_p(this._handle), _RTLD_DI_LINKMAP, ctypes.byref(entry))
    address = entry.value
    while address:
        loaded = _LinkMap.from_address(address)
        yield os.fsdecode(loaded.name)
        address = loaded.next


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def install(directory: str) -> None:
    os.umask(0o022)  # the app may run as another user
    for name, content in files():
        path = os.path.join(directory, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # By a rename, since the kubelet may run an init container again while the old files are in use.
        with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "wb") as file:
            file.write(content)
        os.replace(f"{path}.new", path)


if __name__ == "__main__":
    install(sys.argv[1])
