"""Runs an Arm image in QEMU through its GDB stub. Unlike unicorn, QEMU emulates Helium."""

import json
import socket
import subprocess
from contextlib import ExitStack

from ..engine.processes import create_process_group
from ..engine.programs import QEMU, require_qemu
from ..engine.sandbox import create_sandbox
from ..errors import Error
from .elf import ElfImage
from .machine import Register, create_fault_error

GDB_REGISTER_NUMBERS: dict[Register, int] = {"argument": 0, "stack": 13, "link": 14, "pc": 15}
MAX_PACKET_BYTES = 1024  # of memory per GDB packet
STACKED_PC_OFFSET = 24  # in a Cortex-M exception frame


class QemuMachine:
    """A ``Machine`` in a QEMU subprocess, which emulates the board ``machine_name``."""

    def __init__(self, image: ElfImage, machine_name: str) -> None:
        executable = require_qemu()
        with ExitStack() as stack:
            directory = stack.enter_context(create_sandbox({"image.elf": image.content})).directory
            self._log_path = directory / "log"
            socket_pairs = {name: socket.socketpair() for name in ("debugger", "monitor")}
            self._debugger, self._monitor = (
                stack.enter_context(parent_end.makefile("rwb")) for parent_end, _ in socket_pairs.values()
            )
            child_descriptors = {name: child_end.fileno() for name, (_, child_end) in socket_pairs.items()}
            options = f"-M {machine_name} -kernel image.elf -S -display none -serial null -monitor none -nic none"
            options += " -icount shift=0,align=off,sleep=off -gdb chardev:debugger -mon monitor,mode=control"
            for name, descriptor in child_descriptors.items():
                options += f" -chardev socket,id={name},fd={descriptor}"
            with self._log_path.open("wb") as log:
                process = subprocess.Popen(
                    [executable, *options.split()],
                    cwd=directory,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=stack.enter_context(create_process_group()),
                    pass_fds=list(child_descriptors.values()),
                )
            stack.enter_context(process)
            stack.callback(process.kill)
            for parent_end, child_end in socket_pairs.values():
                parent_end.close()  # its file object keeps the descriptor open
                child_end.close()
            self._send_monitor_command("qmp_capabilities")
            # QEMU rejects accesses to single registers until the target description has been requested.
            self._send_gdb_packet("qXfer:features:read:target.xml:0,1")
            self._send_gdb_packet(f"Z1,{image.symbols['bitkiln_fault']:x},2")
            self._exit_stack = stack.pop_all()

    def _create_exit_error(self) -> Error:
        return Error(f"{QEMU} exited unexpectedly: {self._log_path.read_text(errors='replace').strip()[-500:]}")

    def _send_gdb_packet(self, request: str) -> str:
        """Send ``request`` by the GDB remote protocol, and return the payload of the reply."""
        try:
            self._debugger.write(f"+${request}#{sum(request.encode()) % 256:02x}".encode())
            self._debugger.flush()
            reply = b""
            while reply[-3:-2] != b"#":
                if not (chunk := self._debugger.read1()):
                    raise EOFError
                reply += chunk
        except OSError, EOFError:
            raise self._create_exit_error() from None
        return reply[reply.index(b"$") + 1 : -3].decode()

    def _send_monitor_command(self, command: str) -> dict[str, int]:
        """Execute the QMP ``command``, and return its result."""
        try:
            self._monitor.write(json.dumps({"execute": command}).encode())
            self._monitor.flush()
            return next(dict(reply["return"]) for reply in map(json.loads, self._monitor) if "return" in reply)
        except OSError, StopIteration:
            raise self._create_exit_error() from None

    def read_memory(self, address: int, byte_count: int) -> bytes:
        replies = (
            self._send_gdb_packet(f"m{address + offset:x},{min(MAX_PACKET_BYTES, byte_count - offset):x}")
            for offset in range(0, byte_count, MAX_PACKET_BYTES)
        )
        return bytes.fromhex("".join(replies))

    def write_memory(self, address: int, content: bytes) -> None:
        for offset in range(0, len(content), MAX_PACKET_BYTES):
            chunk = content[offset : offset + MAX_PACKET_BYTES]
            self._send_gdb_packet(f"M{address + offset:x},{len(chunk):x}:{chunk.hex()}")

    def read_register(self, register: Register) -> int:
        return int.from_bytes(bytes.fromhex(self._send_gdb_packet(f"p{GDB_REGISTER_NUMBERS[register]:x}")), "little")

    def write_register(self, register: Register, value: int) -> None:
        self._send_gdb_packet(f"P{GDB_REGISTER_NUMBERS[register]:x}={value.to_bytes(4, 'little').hex()}")

    def run_until(self, start_address: int, stop_address: int) -> None:
        self.write_register("pc", start_address)
        # Set the Thumb bit of xPSR, which is clear if the image has no vector table at the reset address.
        self._send_gdb_packet("P19=00000001")
        self._send_gdb_packet(f"Z1,{stop_address:x},2")
        self._send_gdb_packet("c")
        self._send_gdb_packet(f"z1,{stop_address:x},2")
        if self.read_register("pc") != stop_address:  # the only other breakpoint is in the fault handler
            stacked_pc = self.read_memory(self.read_register("stack") + STACKED_PC_OFFSET, 4)
            raise create_fault_error(int.from_bytes(stacked_pc, "little"), "HardFault")

    def count_instructions(self) -> int:
        return self._send_monitor_command("query-replay")["icount"]

    def close(self) -> None:
        self._exit_stack.close()
