"""How a call travels to the ranks, and its value back. docs/shipping.md has the closed list of what travels.

    caller                                            rank
    pack_call(fn, args) ------- payload ------------> unpack_call
    unpack_values <------------ payload ------------- pack_value

The files, in the order in which to read them:

    calls          the four functions above
    payloads       the files and descriptors that cross between the processes
    pickler        cloudpickle's pickler, with functions that keep their source, their cells and their globals
    classes        classes that travel whole, such as a notebook's
    objects        the objects that plain pickling would refuse or change
    storages       the memory of tensors and arrays: shared if it was shared, and otherwise copied
    dependencies   the modules, libraries and patches that a call reaches
    modules        what the user has set on those modules, measured against a fresh import
    settings       what the user has set on torch, numpy, warnings and logging
    cache          the variables that live ranks keep from one call to the next
    namespaces     where a function finds its globals on a rank
    naming         the path from the user's variables to a value, for messages
"""

from labkit.common.frames import Role, declare
from labkit.shipping.cache import VariableCache, take
from labkit.shipping.calls import PackedCall, Payload, pack_call, pack_value, share_tensors, unpack_call, unpack_values
from labkit.shipping.namespaces import look_up
from labkit.shipping.settings import preload

__all__ = [
    "PackedCall",
    "Payload",
    "VariableCache",
    "look_up",
    "pack_call",
    "pack_value",
    "preload",
    "share_tensors",
    "take",
    "unpack_call",
    "unpack_values",
]

declare(__file__, Role.COPIER)
