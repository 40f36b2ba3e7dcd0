"""The chart's last act: with the operator gone, its finalizers would make every deletion hang.

Run as `python -m tenure.controller.uninstall [NAMESPACE...]`.
"""

import asyncio
import sys
from collections.abc import Sequence
from http import HTTPStatus

from tenure.api.fields import API_GROUP
from tenure.controller.kinds import GROUPS, key_of
from tenure.controller.kube import ApiError, Kube, Stale


async def remove_finalizers(kube: Kube, namespace: str) -> None:
    """In one namespace, or with "" in all. Returns once a list shows none."""
    clean = False
    while not clean:
        clean = True
        for group in await kube.list(GROUPS, namespace):
            finalizers = group["metadata"].get("finalizers") or []
            others = [name for name in finalizers if not name.startswith(f"{API_GROUP}/")]
            if others != finalizers:
                clean = False
                try:
                    await kube.patch(GROUPS, group, {"metadata": {"finalizers": others}})
                except Stale:
                    continue
                print("removed the finalizer of", "/".join(key_of(group)))


async def main(namespaces: Sequence[str]) -> None:
    kube = await Kube.connect()
    try:
        for namespace in namespaces or [""]:
            await remove_finalizers(kube, namespace)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:  # with no CRD there is no group
            sys.exit(str(error))
    finally:
        await kube.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
