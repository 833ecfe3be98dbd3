"""What `jax.export` needs in order to serialise a function whose arguments hold funnet's containers."""

import json
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def serializable(kind: type[T]) -> type[T]:
    """Register a pytree class under the name `funnet.<its name>`, which exported files then hold."""

    def read(static_fields: Any) -> Any:
        fields = json.loads(static_fields)
        return None if fields is None else tuple(fields)

    return jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"funnet.{kind.__name__}",
        serialize_auxdata=lambda static_fields: json.dumps(static_fields).encode(),
        deserialize_auxdata=read,
    )
