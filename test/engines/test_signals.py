import subprocess
import sys


def test_engines_released_out_of_order_leave_the_signal_stack_in_place():
    program = """
import ctypes, gc
from feature_frontend.engines.openvino import OpenVino

def get_signal_stack_address():
    stack = (ctypes.c_size_t * 3)()
    ctypes.CDLL(None).sigaltstack(None, stack)
    return stack[0]

first = OpenVino(1)
address = get_signal_stack_address()
second = OpenVino(1)
assert get_signal_stack_address() == address
del first, second
gc.collect()
assert get_signal_stack_address() == address
"""
    subprocess.run([sys.executable, "-c", program], check=True)
