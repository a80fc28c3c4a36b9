"""Opens the device that was chosen, and imports only that kind of device."""

from __future__ import annotations

from nbxtune.devices.discovery import DeviceChoice
from nbxtune.devices.interface import Device


def open_device(choice: DeviceChoice) -> Device:
    if choice.kind == "card":
        from nbxtune.devices.cuda import CudaDevice

        return CudaDevice(choice.index)
    if choice.kind == "offline":
        from nbxtune.devices.offline import AbsentCard

        return AbsentCard(choice.target)
    from nbxtune.devices.interpreter import Interpreter

    return Interpreter()
