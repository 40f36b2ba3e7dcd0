"""Checks a new LeadershipGroup against the generated CRD, and words each refusal as Kubernetes 1.34 does.

No rule is written here: jsonschema applies the CRD's schema, and a CEL library its `x-kubernetes-validations`.
"""

import copy
import json
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import cel
import jsonschema
from cel.stdlib import add_stdlib_to_context

from tenure.common.names import GROUP_KIND
from tenure.resources import crds
from tenure.resources.crds import Schema

FieldPath = tuple[str | int, ...]

_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
# After one of these the API server runs no CEL rule, since a rule could then fail to run or cost too much.
_BLOCKING = {"type", "required", "enum", "maxLength", "maxItems", "maxProperties"}
_NOT_CHECKED = (
    "<nil>: Invalid value: null: some validation rules were not checked because the object was invalid; "
    "correct the existing errors to complete validation"
)
_OBJECT_META = {
    *("annotations", "creationTimestamp", "deletionGracePeriodSeconds", "deletionTimestamp", "finalizers"),
    *("generateName", "generation", "labels", "managedFields", "namespace", "ownerReferences", "resourceVersion"),
    *("selfLink", "uid"),
}


class InvalidGroup(ValueError):
    """The API server would refuse the group. `causes` are its reasons, one for each mistake."""

    def __init__(self, name: object, causes: list[str]) -> None:
        listed = "".join(f"\n* {cause}" for cause in causes) if len(causes) > 1 else f" {causes[0]}"
        super().__init__(f"The {GROUP_KIND} {_json(name)} is invalid:{listed}")
        self.causes = causes


def admit(given: dict[str, Any]) -> dict[str, Any]:
    """The group as the API server would store it: with its defaults, and with no status. Raises InvalidGroup."""
    schema = _group_schema()
    group = copy.deepcopy({key: value for key, value in given.items() if key != "status"})
    metadata = group["metadata"] = group.get("metadata") or {}
    name = metadata.get("name") or "" if isinstance(metadata, dict) else ""
    if unknown := sorted(_apply_defaults(schema, group)):
        raise InvalidGroup(name, [f"strict decoding error: {', '.join(f'unknown field {each}' for each in unknown)}"])

    errors = list(_Validator(schema).iter_errors(group))
    causes = [] if name else ["metadata.name: Required value: name or generateName is required"]
    causes += [cause for error in errors for cause in _schema_causes(error)]
    causes += _duplicates(schema, group)
    if not name or any(error.validator in _BLOCKING for error in errors):
        causes.append(_NOT_CHECKED)
    else:
        causes += _broken_rules(schema, group)
    if causes:
        raise InvalidGroup(name, list(dict.fromkeys(causes)))
    return group


@cache
def _group_schema() -> Schema:
    definition = next(each for each in crds.definitions() if each["spec"]["names"]["kind"] == GROUP_KIND)
    schema: Schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    # A CRD cannot list the standard fields of `metadata`. The API server knows them by itself.
    schema["properties"]["metadata"]["properties"] |= {field: {} for field in _OBJECT_META}
    return schema


def _walk(schema: Schema, value: Any, path: FieldPath = ()) -> Iterator[tuple[Schema, Any, FieldPath]]:
    """Each value that has a schema, parents first. The caller may change an object before its fields are visited."""
    yield schema, value, path
    if isinstance(value, dict):
        for key, child in value.items():
            if child_schema := schema.get("properties", {}).get(key, schema.get("additionalProperties")):
                yield from _walk(child_schema, child, (*path, key))
    elif isinstance(value, list) and "items" in schema:
        for index, item in enumerate(value):
            yield from _walk(schema["items"], item, (*path, index))


def _apply_defaults(schema: Schema, group: dict[str, Any]) -> list[str]:
    """Drops nulls and fills in defaults. Returns the quoted paths of the fields that the schema does not have."""
    unknown = []
    for node, value, path in _walk(schema, group):
        if isinstance(value, dict) and node.get("type") == "object":
            fields = node.get("properties")
            unknown += [_json(_dotted((*path, key))) for key in value if fields is not None and key not in fields]
            for key in [key for key, child in value.items() if child is None]:
                del value[key]
            for key, field in (fields or {}).items():
                if "default" in field:
                    value.setdefault(key, copy.deepcopy(field["default"]))
    return unknown


def _check_pattern(_validator: object, pattern: str, value: object, _schema: Schema) -> Iterator[Any]:
    # Through CEL, whose regular expressions are the API server's. In Python's, `$` lets a final newline pass.
    if isinstance(value, str) and not cel.evaluate("text.matches(pattern)", {"text": value, "pattern": pattern}):
        yield jsonschema.ValidationError("")


def _check_int_or_string(_validator: object, _wanted: bool, value: object, _schema: Schema) -> Iterator[Any]:
    if type(value) not in (int, str):
        yield jsonschema.ValidationError("", validator="type", validator_value="integer,string")


_Validator = jsonschema.validators.extend(
    jsonschema.Draft4Validator, {"pattern": _check_pattern, "x-kubernetes-int-or-string": _check_int_or_string}
)


def _schema_causes(error: Any) -> list[str]:
    field, value, limit = _dotted(error.absolute_path), error.instance, error.validator_value
    invalid = f"{field}: Invalid value: {_json(value)}: {field} in body"
    match error.validator:
        case "required":
            return [f"{field}.{key}: Required value" for key in limit if key not in value]
        case "type":
            kind = _json(_TYPES[type(value)])
            return [f"{field}: Invalid value: {kind}: {field} in body must be of type {limit}: {kind}"]
        case "enum":
            return [f"{field}: Unsupported value: {_json(value)}: supported values: {', '.join(map(_json, limit))}"]
        case "maxLength":
            return [f"{field}: Too long: may not be more than {limit} bytes"]
        case "maxItems" | "maxProperties":
            return [f"{field}: Too many: {len(value)}: must have at most {limit} items"]
        case "minLength":
            return [f"{invalid} should be at least {limit} chars long"]
        case "minItems":
            return [f"{field}: Invalid value: {len(value)}: {field} in body should have at least {limit} items"]
        case "minimum":
            return [f"{invalid} should be greater than or equal to {limit}"]
        case "maximum":
            return [f"{invalid} should be less than or equal to {limit}"]
        case "pattern":
            return [f"{invalid} should match '{limit}'"]
    return [f"{field}: Invalid value: {error.message}"]


def _duplicates(schema: Schema, group: dict[str, Any]) -> Iterator[str]:
    for node, items, path in _walk(schema, group):
        if isinstance(items, list) and (fields := node.get("x-kubernetes-list-map-keys")):
            keys = []
            for index, item in enumerate(items):
                field = _dotted((*path, index))
                if not isinstance(item, dict):
                    if item is not None:
                        yield f"{field}: Invalid value: {_json(item)}: must be an object for an array of list-type map"
                    break
                keys.append(key := {name: item[name] for name in fields if name in item})
                if keys.count(key) == 2:
                    yield f"{field}: Duplicate value: {_json(key)}"


@cache
def _compile(rule: str) -> cel.Program:
    return cel.compile(rule)


def _broken_rules(schema: Schema, group: dict[str, Any]) -> Iterator[str]:
    context = cel.Context()
    add_stdlib_to_context(context, ["strings"])
    group = copy.deepcopy(group)
    for node, value, _ in _walk(schema, group):
        if "properties" in node and isinstance(value, dict) and "namespace" in value:  # a reserved word in CEL
            value["__namespace__"] = value["namespace"]
    for node, value, path in _walk(schema, group):
        for rule in node.get("x-kubernetes-validations", ()):
            program = _compile(rule["rule"])
            if "oldSelf" in program.variables():  # such a rule is for edits only
                continue
            field = _dotted((*path, *rule.get("fieldPath", "").split(".")[1:])) or "<nil>"
            invalid = f"{field}: Invalid value: {_json(node.get('type', ''))}"
            try:
                context.add_variable("self", value)
                if not program.execute(context):
                    yield f"{invalid}: {rule['message']}"
            except Exception as error:  # the library raises many kinds, and the API server refuses on any
                yield f"{invalid}: {error} evaluating rule: {rule['message']}"


def _dotted(path: Iterable[str | int]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
