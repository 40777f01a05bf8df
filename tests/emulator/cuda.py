"""`torch.cuda`, and the methods of tensors and storages that the CPU build leaves without a case for CUDA."""

import sys
import time
from enum import IntEnum
from functools import wraps
from types import ModuleType, SimpleNamespace

import torch
from torch import _C

from tests.emulator.native import lasting, lib
from tests.emulator.pinned import peak_pinned_bytes, pinned_bytes
from tests.emulator.threads import let_main_thread_run_ahead

_PROPERTIES = SimpleNamespace(
    name="Emulated H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return _C._accelerator_getDeviceIndex() if index is None else index


def _set_device(index):
    if index >= 0:
        _C._accelerator_setDeviceIndex(index)


def _exchange_device(index):
    previous = _index() if index >= 0 else -1
    _set_device(index)
    return previous


def _nothing(*args, **kwargs):
    pass


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda")

    def record(self, stream=None):
        self.recorded_at = time.perf_counter()
        super().record(stream)

    def synchronize(self):
        let_main_thread_run_ahead()
        super().synchronize()

    def elapsed_time(self, end_event):
        """By the host's clock, as work runs at once."""
        if not (self.query() and end_event.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end_event.recorded_at - self.recorded_at)


def _stream(stream_id, device):
    return Stream(stream_id=stream_id, device_index=_index(device), device_type=int(_C._autograd.DeviceType.CUDA))


class cudaError(IntEnum):
    success = 0
    hostMemoryAlreadyRegistered = 712
    hostMemoryNotRegistered = 713


class Runtime:
    """What `torch.cuda.cudart()` returns."""

    cudaError = cudaError

    @staticmethod
    def cudaHostRegister(address, size, flags):
        torch.empty(0, device="cpu", pin_memory=True)  # Until torch has initialised CUDA, it calls nothing pinned.
        return cudaError.success if lib.pin(address, size) else cudaError.hostMemoryAlreadyRegistered

    @staticmethod
    def cudaHostUnregister(address):
        return cudaError.success if lib.unpin(address) else cudaError.hostMemoryNotRegistered

    @staticmethod
    def cudaGetErrorString(error):
        return error.name


def _allocated(device=None):
    return lib.device_bytes(False)


def _peak(device=None):
    return lib.device_bytes(True)


def _install_module():
    generators = tuple(torch.Generator(f"cuda:{index}") for index in range(lib.device_count()))
    for generator in generators:
        lib.add_default_generator(generator._cdata)
    # Where torch's own Python can stay, these are the parts of its C extension that it calls.
    vars(_C).update(
        _cuda_getDevice=_index,
        _cuda_setDevice=_set_device,
        _cuda_emptyCache=_nothing,
        _cuda_clearCublasWorkspaces=_nothing,
        _host_emptyCache=lib.empty_pinned_cache,
        _accelerator_emptyHostCache=lib.empty_pinned_cache,
        _accelerator_emptyCache=_nothing,
        _accelerator_isAllocatorInitialized=lambda: True,
    )
    vars(torch.cuda).update(
        _initialized=True,
        _cudart=Runtime,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo needs two distinct functions.
        _sleep=_nothing,
        is_available=lambda: True,
        device_count=lambda: lib.device_count(),
        default_generators=generators,
        get_device_properties=lambda device=None: _PROPERTIES,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        Stream=Stream,
        Event=Event,
        set_stream=lambda stream: _C._accelerator_setStream(stream),
        current_stream=lambda device=None: _stream(lib.current_stream(), device),
        default_stream=lambda device=None: _stream(0, device),
        synchronize=lambda device=None: _C._accelerator_synchronizeDevice(_index(device)),
        memory_allocated=_allocated,
        memory_reserved=_allocated,
        max_memory_allocated=_peak,
        max_memory_reserved=_peak,
        reset_peak_memory_stats=lambda device=None: lib.reset_device_peak(),
        mem_get_info=lambda device=None: (_PROPERTIES.total_memory - _allocated(), _PROPERTIES.total_memory),
        host_memory_stats=lambda: {
            "allocated_bytes.current": pinned_bytes(),
            "allocated_bytes.peak": peak_pinned_bytes(),
        },
    )


def _install_storage():
    resize = torch.UntypedStorage.resize_

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        lib.resize_storage(storage._cdata, size)
        return storage

    new = torch.UntypedStorage.__new__

    def __new__(cls, *args, device=None, **kwargs):
        if device is None or torch.device(device).type != "cuda":
            return new(cls, *args, device=device, **kwargs)
        return torch.empty(*args or [0], dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage.resize_, torch.UntypedStorage.__new__ = resize_, __new__


def _watch_export(name):
    """These hand memory to code that the dispatcher does not see, so each counts as a read."""
    export = getattr(torch.Tensor, name)

    @wraps(export)
    def read(tensor, *args, **kwargs):
        if type(tensor) is torch.Tensor and tensor.is_cpu and _C._has_storage(tensor):
            lib.read_from_host(tensor._cdata, lasting(name))
        return export(tensor, *args, **kwargs)

    setattr(torch.Tensor, name, read)


def install():
    # The emulator runs no CUDA kernels. Without those, bitsandbytes takes the ones that it has written in torch.
    sys.modules.setdefault(name := "bitsandbytes.backends.cuda.ops", ModuleType(name))
    _install_module()
    _install_storage()
    for name in ("numpy", "tolist", "__dlpack__"):
        _watch_export(name)
