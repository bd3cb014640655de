"""Six STS3215 servos behind a pseudo-terminal: their registers and their protocol. Something else must move them."""

import contextlib
import fcntl
import os
import select
import termios
import threading
import tty
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from robopolicy.arrays import Ints
from robopolicy.calibration import Calibration

_PING, _READ, _WRITE, _SYNC_READ, _SYNC_WRITE = 0x01, 0x02, 0x03, 0x82, 0x83
_HEADER, _BROADCAST = b"\xff\xff", 0xFE


class Register(IntEnum):
    """By address."""

    FIRMWARE = 0
    MODEL = 3
    ID = 5
    MIN_POSITION = 9
    MAX_POSITION = 11
    MAX_TORQUE = 16
    PHASE = 18
    HOMING_OFFSET = 31
    MODE = 33
    TORQUE = 40
    GOAL = 42
    GOAL_SPEED = 46
    TORQUE_LIMIT = 48
    POSITION = 56
    VOLTAGE = 62
    TEMPERATURE = 63
    STATUS = 65


_ONE_BYTE = {Register[name] for name in ("ID", "PHASE", "MODE", "TORQUE", "VOLTAGE", "TEMPERATURE", "STATUS")}
_SIGN_BIT = {Register.HOMING_OFFSET: 11, Register.GOAL: 15, Register.GOAL_SPEED: 15, Register.POSITION: 15}


class ServoBus:
    """Indexing by a `Register` reads or writes it in all six. Hold `lock` while doing so."""

    def __init__(self, calibration: Calibration, ticks: Ints) -> None:
        self.lock = threading.RLock()
        self._memory = np.zeros((len(calibration), 256), np.uint8)
        ids, offsets, lows, highs = np.array(
            [(c.id, c.homing_offset, c.range_min, c.range_max) for c in calibration.values()]
        ).T
        self[Register.ID], self[Register.HOMING_OFFSET] = ids, offsets
        self[Register.MIN_POSITION], self[Register.MAX_POSITION] = lows, highs
        self[Register.FIRMWARE], self[Register.MODEL], self[Register.PHASE] = 0x0A03, 777, 12
        self[Register.VOLTAGE], self[Register.TEMPERATURE] = 120, 30
        self[Register.MAX_TORQUE] = self[Register.TORQUE_LIMIT] = 1000
        self[Register.POSITION] = self[Register.GOAL] = ticks
        self.plug_in()

    def __getitem__(self, register: Register) -> Ints:
        raw = self._memory[:, register].astype(np.int64)
        if register not in _ONE_BYTE:
            raw += self._memory[:, register + 1].astype(np.int64) << 8
        sign = 1 << _SIGN_BIT.get(register, 16)  # sign and magnitude, not two's complement
        return np.where(raw & sign, -(raw & (sign - 1)), raw)

    def __setitem__(self, register: Register, values: Ints | int) -> None:
        raw = np.abs(values) | (np.asarray(values) < 0) << _SIGN_BIT.get(register, 16)
        self._memory[:, register] = raw & 0xFF
        if register not in _ONE_BYTE:
            self._memory[:, register + 1] = raw >> 8

    def plug_in(self) -> None:
        """Open a new port, at `path`."""
        self._master, self._slave = os.openpty()  # Keeping the slave open spares the master errors between clients.
        tty.setraw(self._slave)
        os.set_blocking(self._master, False)
        self.path, self._unplugged = os.ttyname(self._slave), threading.Event()
        self._listener = threading.Thread(target=self._serve, daemon=True)
        self._listener.start()

    def close(self) -> None:
        """As when the USB cable is pulled, the servos keep their state."""
        if not self._unplugged.is_set():
            self._unplugged.set()
            self._listener.join()
            os.close(self._master)
            os.close(self._slave)

    def answer(self, target: int, instruction: int, data: bytes) -> bytes:
        """Obey one packet, and return the replies to it."""
        with self.lock:
            if instruction == _PING:
                return self._status(target, 0, 0)
            if len(data) < 2:
                return b""
            if instruction == _READ:
                return self._status(target, data[0], data[1])
            if instruction == _SYNC_READ:
                return b"".join(self._status(servo, data[0], data[1]) for servo in data[2:])
            if instruction == _WRITE:
                self.write(target, data[0], data[1:])
                return self._status(target, 0, 0)
            if instruction == _SYNC_WRITE:
                for start in range(2, len(data) - data[1], data[1] + 1):
                    self.write(data[start], data[0], data[start + 1 : start + 1 + data[1]])
            return b""

    def write(self, servo: int, address: int, data: bytes) -> None:
        rows = (self[Register.ID] == servo) | (servo == _BROADCAST)
        for place, byte in enumerate(data, address):
            if Register.ID <= place < Register.POSITION or 80 <= place <= 86:  # The rest is read-only.
                self._memory[rows, place] = byte
            if place == Register.GOAL:  # As users report of the real servos, a goal switches the torque on.
                self._memory[rows, Register.TORQUE] = 1

    def _status(self, servo: int, address: int, length: int) -> bytes:
        found = self._memory[self._memory[:, Register.ID] == servo]
        return b"".join(
            _packet(servo, row[Register.STATUS], bytes(row[address : address + min(length, 253)])) for row in found
        )

    def _serve(self) -> None:
        received = bytearray()
        while not self._unplugged.is_set():
            if not select.select([self._master], [], [], 0.05)[0]:
                received.clear()  # A gap ends a half-sent packet.
                # A client that is killed leaves its exclusive claim on a pseudo-terminal, unlike on a real port.
                fcntl.ioctl(self._slave, termios.TIOCNXCL)
                continue
            with contextlib.suppress(BlockingIOError):  # When nobody reads, replies are lost, as on a wire.
                received += os.read(self._master, 4096)
                for packet in _take_packets(received):
                    os.write(self._master, self.answer(packet[2], packet[4], packet[5:-1]))


def _packet(servo: int, code: int, data: bytes) -> bytes:
    body = bytes([servo, len(data) + 2, code]) + data
    return _HEADER + body + bytes([~sum(body) & 0xFF])


def _take_packets(received: bytearray) -> Iterator[bytes]:
    """Remove and yield the whole packets. Servos ignore anything with a wrong checksum."""
    while len(received) >= 6:
        plausible, size = received.startswith(_HEADER) and received[2] != 0xFF and received[3] >= 2, received[3] + 4
        if plausible and len(received) < size:
            return
        packet = bytes(received[:size])
        whole = plausible and packet == _packet(packet[2], packet[4], packet[5:-1])
        del received[: size if whole else 1]
        if whole:
            yield packet
