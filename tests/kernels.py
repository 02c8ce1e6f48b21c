"""Drive a real Jupyter kernel, as a notebook does."""

import re
import sys
import textwrap
from dataclasses import dataclass, field

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

PATIENCE = 180
PRELUDE = """
%load_ext labkit
import os, time
import torch
import torch.distributed as dist
import labkit
"""


@dataclass
class Output:
    stdout: str = ""
    stderr: str = ""
    displays: list[dict] = field(default_factory=list)  # MIME bundles, the cell's value among them
    error: str | None = None  # the exception's class
    traceback: str = ""
    updatable: dict[str, dict] = field(default_factory=dict)  # those of the displays that have an id


class _ThisPython(KernelManager):
    kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])


class Kernel:
    """Starts in `folder`, and has run PRELUDE by the time that it runs anything else."""

    def __init__(self, folder, **popen):
        self._manager = _ThisPython(connection_file=str(folder / "kernel.json"))
        self._manager.start_kernel(cwd=str(folder), **popen)
        self.pid = self._manager.provisioner.pid
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(PATIENCE)
        self.start(PRELUDE)

    def start(self, code):
        self._request = self._client.execute(textwrap.dedent(code).strip("\n"), stop_on_error=False)
        self._output = Output()

    def wait(self, until=None):
        """The cell's output once it has ended, or once it has printed `until`."""
        output = self._output
        while until is None or until not in output.stdout + output.stderr:
            message = self._client.get_iopub_msg(timeout=PATIENCE)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != self._request:
                continue
            if kind == "stream":
                setattr(output, content["name"], getattr(output, content["name"]) + content["text"])
            elif kind in ("display_data", "execute_result"):
                output.displays.append(content["data"])
                output.updatable[content.get("transient", {}).get("display_id")] = content["data"]
            elif kind == "update_display_data":
                shown = output.updatable.get(content["transient"]["display_id"], {})
                shown.clear()
                shown.update(content["data"])
            elif kind == "clear_output":
                output = self._output = Output()
            elif kind == "error":
                output.error = content["ename"]
                output.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif kind == "status" and content["execution_state"] == "idle":
                assert until is None, f"The cell ended without printing {until!r}: {output}"
                break
        return output

    def attempt(self, code):
        self.start(code)
        return self.wait()

    def run(self, code):
        output = self.attempt(code)
        assert output.error is None, output.traceback
        return output

    def value(self, expression):
        """Of an expression whose repr is a literal."""
        return eval(self.run(f"print(repr({expression}))").stdout.splitlines()[-1])

    def interrupt(self):
        self._manager.interrupt_kernel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
