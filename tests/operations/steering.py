"""Hooks for Schemathesis: ids and tensors made at random would only ever meet 404 and 422."""

import schemathesis

schemathesis.serializer.alias("application/x-safetensors", "application/octet-stream")

TENSORS_FIELD = {"sessions": "params", "params": "params", "step": "grads"}


@schemathesis.hook
def before_call(context, case, kwargs):
    """Aim most requests at the session "live". The choice follows from the case, so it repeats."""
    if case.path.endswith("/reassign"):  # "live" must stay where it is.
        case.path_parameters["id"] = "moving"
    elif (
        len(str([case.path_parameters, case.query, case.body])) % 4 == 0 or case.method == "DELETE"
    ):
        return
    elif "id" in case.path_parameters:
        case.path_parameters["id"] = "live"
    field = TENSORS_FIELD.get(case.path.rpartition("/")[2])
    if field and isinstance(case.body, dict):
        case.query, case.body[field] = {}, {"w": [1, 2]}
        case.body.pop("shapes", None)
    elif case.media_type == "application/octet-stream":
        case.body = bytes(16)
