"""How functions, values and tensors travel to the ranks and back.

The rule: what runs in one process runs the same on a rank, or labkit names the variable and the fix.

    parcels      pack and unpack a call and its values
    pickler      functions and classes
    naming       which variable it is that cannot travel
    objects      what plain pickling would refuse or change
    storages     the memory of tensors and arrays: shared if it was shared, and otherwise copied
    namespaces   where a function finds its globals, and what live ranks keep between calls
    modules      what the caller has set on its own modules
    settings     what it has set on torch, numpy, warnings and logging
"""

from labkit.common.frames import Role, declare
from labkit.shipping.namespaces import Loans, look_up
from labkit.shipping.parcels import pack_value, packed, take, unpack_call, unpack_values

__all__ = ["Loans", "look_up", "pack_value", "packed", "take", "unpack_call", "unpack_values"]

declare(__file__, Role.COPIER)
