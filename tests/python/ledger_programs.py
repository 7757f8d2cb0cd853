"""How the programs that test the ledger on CUDA begin, and what they expect of it."""

from support import REAL_GPU

SYNC = {"sync": (1, 0)}
ITEM = {"d2h": (1, 4), **SYNC}
# has_cupti() asks in a way that devguard takes for no profiler's.
START = """
import ctypes, devguard
x, pinned = torch.ones(256).cuda(), torch.zeros(256).pin_memory()
cupti = ctypes.CDLL(next(l.split()[-1] for l in open("/proc/self/maps") if "/libcupti" in l))
subscribe = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(("cuptiSubscribe", cupti))
idle, handle = ctypes.cast(ctypes.CDLL(None).abs, ctypes.c_void_p), ctypes.c_void_p()
def has_cupti():
    if subscribe(ctypes.byref(handle), idle, None) != 0: return True
    cupti.cuptiUnsubscribe(handle)
    return False
def budget(work):
    try:
        with devguard.budget(syncs=0): work()
    except devguard.DeviceError as error:
        return "unchecked" if "cannot be checked" in str(error) else "exceeded"
    return "kept"
"""
if not REAL_GPU:
    START = START.replace('"/libcupti"', '"/libcupti_absent"')
