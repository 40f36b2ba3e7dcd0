"""The annotation `tenure.dev/transfer`: a request to end one tenure, which the operator passes on to the store.

It holds JSON such as {"election": "main", "token": 7, "to": "app-2"}, every field optional, or just a pod's name.
With "acceptDataLoss": true, the pod may be promoted whatever it lacks.
"""

import msgspec

from tenure.common import names
from tenure.controller.groups import lookups, objects
from tenure.controller.runtime import kinds
from tenure.controller.runtime.context import OperatorContext
from tenure.controller.runtime.kinds import GROUPS, Obj
from tenure.controller.runtime.reporting import post_event
from tenure.election.admin import request_transfer
from tenure.election.keys import Keys, check_path
from tenure.election.promotion.admin import accept_data_loss
from tenure.election.promotion.records import PromotionState
from tenure.election.records import Record, decode
from tenure.store.base import Store, StoreUnavailable


class TransferRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    election: str = names.DEFAULT_ELECTION
    token: int | None = None
    to: str = ""
    accept_data_loss: bool = False


def parse(text: str) -> TransferRequest:
    """Raises ValueError."""
    if not (text := text.strip()).startswith("{"):
        return TransferRequest(to=text.removeprefix("pod/"))
    try:
        request = msgspec.json.decode(text, type=TransferRequest)
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from error
    check_path(request.election)
    return request


async def handle(context: OperatorContext, store: Store | None, group: Obj) -> None:
    text = kinds.annotations(group).get(names.TRANSFER_ANNOTATION)
    if text is None:
        return
    try:
        request = parse(text)
        token, to_uid = _resolve(context, group, request)
    except ValueError as error:
        await _annotate(context, group, None)
        message = f"The annotation {names.TRANSFER_ANNOTATION} was removed and had no effect: {error}"
        await post_event(context.kube, group, "TransferRefused", message, once=kinds.version_of(group), warning=True)
        return
    if request.token is None:
        # The token goes into the request first. Without it, the other replica could end the successor's tenure too.
        pinned = {"election": request.election, "token": token, "to": request.to}
        group = await _annotate(context, group, msgspec.json.encode(pinned).decode())
    if store is None:
        raise StoreUnavailable("the transfer waits for the group's ensemble")
    keys, spec = objects.keys_of(group), objects.spec_of(group)
    if request.accept_data_loss:
        await accept_data_loss(store, keys, token, to_uid)
    if (
        spec.hooks
        and request.election == names.DEFAULT_ELECTION
        and to_uid
        and (request.accept_data_loss or spec.paused)
    ):
        token = await _token_to_end(store, keys, token, to_uid)
    await request_transfer(store, keys, request.election, token, to_uid)
    await _annotate(context, group, None)
    if request.accept_data_loss:
        message = f"{request.to} may be promoted although it may lack acknowledged writes"
        once = f"{request.token}/{to_uid}"
        await post_event(context.kube, group, "DataLossAccepted", message, once=once, warning=True)


async def _token_to_end(store: Store, keys: Keys, token: int, to_uid: str) -> int:
    """Status does not show a holder whose app is not promoted. It is meant, unless a later tenure has served."""
    # The record is read first, so that a holder which has served meanwhile shows in the state.
    tenure, promotion = await store.get(keys.tenure(names.DEFAULT_ELECTION)), await store.get(keys.promotion_state)
    if tenure is None or promotion is None or decode(promotion.value, PromotionState).served_token > token:
        return token
    record = decode(tenure.value, Record)
    return max(record.token, token) if record.holder and record.holder.uid != to_uid else token


def _resolve(context: OperatorContext, group: Obj, request: TransferRequest) -> tuple[int, str]:
    entries = {each["name"]: each for each in group.get("status", {}).get("elections", ())}
    entry = entries.get(request.election, {})
    if request.accept_data_loss:
        _check_acceptance(group, request, entry)
    if request.token is None and not entry.get("leader") and not (objects.spec_of(group).paused and "token" in entry):
        raise ValueError(f"nobody leads the election {request.election!r}")
    token = entry["token"] if request.token is None else request.token
    if token > entry.get("token", 0):
        raise ValueError(f"the election {request.election!r} has not reached token {token}")
    members = {pod.name: pod.uid for pod in lookups.members_of(context, group)}
    if request.to and request.to not in members:
        raise ValueError(f"{request.to!r} is not a member")
    return token, members.get(request.to, "")


def _check_acceptance(group: Obj, request: TransferRequest, entry: Obj) -> None:
    hooks = objects.spec_of(group).hooks
    if not (hooks and hooks.position) or request.election != names.DEFAULT_ELECTION:
        raise ValueError("acceptDataLoss is only for the election main of a group with hooks.position")
    # A request without a token would take effect again whenever a tool applied it again.
    if not request.to or request.token is None:
        raise ValueError('acceptDataLoss needs "to", and the "token" that status shows, or 0 if it shows none')
    if (last := entry.get("tenures", [{}])[0]).get("token", 0) > request.token:
        raise ValueError(f"{last['leader']} has led since token {request.token}")


async def _annotate(context: OperatorContext, group: Obj, value: str | None) -> Obj:
    return await context.kube.patch(GROUPS, group, {"metadata": {"annotations": {names.TRANSFER_ANNOTATION: value}}})
