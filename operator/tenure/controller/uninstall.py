"""Removes Tenure's finalizers at `helm uninstall`. With no operator, they would make deletions hang.

It covers every namespace, since one that was taken off `watchNamespaces` keeps its finalizers. If another Helm release
of Tenure serves a group, its operator puts the finalizer back. Run as `python -m tenure.controller.uninstall`.
"""

import asyncio
import sys
from http import HTTPStatus

from tenure.common.names import API_GROUP
from tenure.controller.runtime.kinds import ENSEMBLES, GROUPS, Kind, key_of, uid_of
from tenure.controller.runtime.kube import ApiError, Kube, StaleView


async def remove_finalizers(kube: Kube, kind: Kind) -> None:
    done: set[str] = set()  # each only once, so as not to fight that operator
    clean = False
    while not clean:
        clean = True
        for obj in await kube.list(kind, None):
            finalizers = obj["metadata"].get("finalizers") or []
            others = [name for name in finalizers if not name.startswith(f"{API_GROUP}/")]
            if others != finalizers and uid_of(obj) not in done:
                clean = False
                try:
                    await kube.patch(kind, obj, {"metadata": {"finalizers": others}})
                except StaleView:
                    continue
                done.add(uid_of(obj))
                print("removed the finalizer of", kind.kind, "/".join(key_of(obj)))


async def main() -> None:
    kube = await Kube.connect()
    try:
        for kind in (GROUPS, ENSEMBLES):
            await remove_finalizers(kube, kind)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:  # with no CRD there is no group
            sys.exit(str(error))
    finally:
        await kube.close()


if __name__ == "__main__":
    asyncio.run(main())
