"""One parameter's entry in the ledger: what backward passes and steps have done to it.

No hook is put on the tensor. The ledger shows it to its entry before and after each backward pass and each step.
"""

import itertools
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch

from labkit.common.frames import Place, users_place
from labkit.common.tensors import is_shared, plain
from labkit.common.torch_internals import local_part
from labkit.debug.checks.samples import checksum, sample, window
from labkit.debug.checks.torch_internals import memory_name, version

PILED_UP = 4  # steps whose gradients are summed, beyond which it is no accident
_numbers = itertools.count()


class Entry:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.number = next(_numbers)
        self.name = f"a {list(tensor.shape)} tensor"  # until it is found in a model
        self.model = -1  # the number of the outermost module that has it
        self.outline = 0  # a digest of that model's names and shapes, and of how many such models there are
        self.twin = 0  # which of those it is
        self._window = memoryview(b"")
        self._extent = 0, 0  # the address and size that the window was made for
        self.reset(tensor)

    def reset(self, tensor: torch.Tensor) -> None:
        """Count from nothing, as each piece of work does."""
        self.gradients = 0  # backward passes that reached it
        self.steps = 0  # that changed it, by an optimizer or by hand
        self.has_optimizer = False  # whether one that holds it has begun a step
        self.summed = 0  # how many steps' gradients are added up in its .grad
        self.applied = 0  # how many steps have applied that same .grad
        self.has_piled_up = False  # whether both of those have ever been too many
        self.has_nan = False  # at the last look
        self.is_handed_on = False  # whether a process that may have a copy of it has been started
        self.is_fresh = False  # whether a backward pass has reached it since its last step
        self.was_reached = False  # the same, as it was at that step
        self.has_gradient = False  # at that step, one that was not all zeros
        self.backward_place = Place()  # of the first backward pass to reach it
        self.step_place = Place()  # of the last step to use it
        self.steps_before = 0  # of the whole process, before that first pass
        self._steps_when_reached = -1  # of the whole process
        self._stamp = _stamp(None)
        self.take_values(tensor)
        self.describe(tensor)

    def take_values(self, tensor: torch.Tensor) -> None:
        self.state = self._read(tensor)  # when it was last seen
        self.trained = self.state  # after its last step
        self.first = zlib.crc32(self.state[0])  # before training

    def describe(self, tensor: torch.Tensor) -> None:
        """Take the properties that seldom change."""
        self.tensor: Callable[[], Any] = weakref.ref(tensor)
        self.memory = memory_name(tensor) if is_shared(tensor) else ""
        self.shares_gradient = tensor.is_leaf and is_shared(tensor.grad)
        self.is_trainable = tensor.requires_grad
        self.is_sharded = hasattr(tensor, "placements")
        self.nbytes = tensor.numel() * tensor.element_size()

    def _read(self, tensor: torch.Tensor) -> tuple[bytes, int, torch.dtype]:
        local = local_part(tensor)
        if not self._window or (local.data_ptr(), local.nbytes) != self._extent:
            self._window = window(local)
            self._extent = (local.data_ptr(), local.nbytes) if self._window else (0, 0)
        return self._window.tobytes(), version(tensor), tensor.dtype

    def reread(self, tensor: torch.Tensor) -> bool:
        """Whether this process has written it since it was last seen. Any process may change shared values."""
        old = self.state
        self.state = self._read(tensor)
        return self.state[1] != old[1] if self.memory else self.state != old

    def is_edited(self, tensor: torch.Tensor) -> bool:
        """Whether it may have been written since its last step. Off the CPU, a write through .data leaves no sign."""
        return self._read(tensor) != self.trained or not tensor.is_cpu

    def before_backward(self, steps: int) -> None:
        tensor = self.tensor()
        if tensor is None:
            return
        gradient = tensor.grad
        if gradient is None:
            self.summed = self.applied = 0
            self._stamp = None
            return
        if steps != self._steps_when_reached and not sample(gradient).strip(b"\0"):
            self.summed = self.applied = 0
        stamp = _stamp(gradient)
        if stamp != self._stamp:
            self._stamp = stamp
            self.applied = 0

    def after_backward(self, steps: int) -> bool:
        """Whether the pass wrote its .grad."""
        stamp = _stamp(getattr(self.tensor(), "grad", None))
        if not stamp or stamp == self._stamp:
            return False
        self._stamp = stamp
        self.reach(steps)
        return True

    def reach(self, steps: int) -> None:
        if not (self.gradients or self.steps):
            self.reread(self.tensor())
            self.first = checksum(self.tensor())
            self.backward_place = self.step_place = users_place()
            self.steps_before = steps
        self.gradients += 1
        self.summed += steps != self._steps_when_reached
        self.is_fresh = True
        self._steps_when_reached = steps

    def take_optimizer(self) -> None:
        self.has_optimizer = True
        if self.steps == 1:  # that one write, as SAM's between its two passes, belongs to the step that now begins
            self.steps = 0

    def before_step(self, gradient: torch.Tensor | None, place: Place) -> bool:
        """Whether there is a gradient to apply, which may be one that another parameter has handed over."""
        stamp = _stamp(gradient)
        if gradient is None or not ((self.is_fresh and stamp == self._stamp) or _is_nonzero(gradient)):
            self.has_gradient = False
            return False
        self.has_gradient = True
        self.applied += 1
        if self.applied > PILED_UP < self.summed:
            self.has_piled_up = True
        self.step_place = place
        self._stamp = stamp
        return True

    def after_step(self, has_rate: bool) -> bool:
        """Whether the step changed it. Where its sample cannot tell, a gradient and a learning rate are taken to."""
        tensor, old = self.tensor(), self.state[0]
        self.trained = self.state = self._read(tensor)
        if self.state[0] != old and not self.memory:
            is_changed = self.has_gradient or tensor.grad is not None
        else:
            may_be_unseen = bool(self.memory) or len(old) < self.nbytes
            is_changed = may_be_unseen and self.has_gradient and has_rate
        self.steps += is_changed
        self.was_reached = self.is_fresh
        self.is_fresh = False
        return is_changed

    def is_stepped_by_hand(self, tensor: torch.Tensor) -> bool:
        """Count a step if it has had a gradient and then been written, with no optimizer."""
        if self.has_optimizer or not (self.is_fresh and self.reread(tensor)):
            return False
        self.steps += 1
        self.is_fresh = False
        return True

    def last_look(self, tensor: torch.Tensor) -> None:
        self.is_stepped_by_hand(tensor)
        self.reread(tensor)
        if self.steps and self._window and tensor.is_floating_point() and not self.memory:  # which may be a vast table
            self.has_nan = bool(plain(tensor).max().isnan())

    def row(self, **more: Any) -> dict[str, Any]:
        names = "gradients steps has_optimizer summed applied memory shares_gradient is_trainable is_sharded first"
        row = {name: getattr(self, name) for name in names.split()}
        row |= {"backward": self.backward_place[:2], "step": self.step_place[:2]}
        values, _, dtype = self.state
        may_be_nan = self.steps and values and dtype.is_floating_point
        is_nan = self.has_nan or (may_be_nan and torch.frombuffer(bytearray(values), dtype=dtype).isnan().any())
        return dict(row, trained=zlib.crc32(self.trained[0]), last=zlib.crc32(values), is_nan=bool(is_nan), **more)


def _is_nonzero(gradient: torch.Tensor) -> bool:
    values = sample(gradient)
    return not values or any(values) or bool(plain(gradient).any())


def _stamp(gradient: torch.Tensor | None) -> tuple[int, int] | None:
    """Changes when a backward pass makes a gradient, or adds to one."""
    if gradient is None:
        return None
    if type(gradient) is torch.Tensor:
        return object.__hash__(gradient), version(gradient)
    return object.__hash__(gradient), version(gradient) + version(local_part(gradient))  # FSDP adds to the local part
