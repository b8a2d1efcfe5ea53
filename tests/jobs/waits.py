"""A Python without torch whose main thread waits, as C code or as Python does, until its standard input closes.

It prints `returned` after each wait that has ended as it should, and `harmed` after any other.
"""

import ctypes
import errno
import os
import queue
import select
import signal
import socket
import struct
import sys
import threading
import time

libc = ctypes.CDLL(None, use_errno=True)
WAIT_MS = 150
released = threading.Event()
on_release = []
semaphore = ctypes.create_string_buffer(32)
libc.sem_init(semaphore, 0, 0)


def say(word):
    os.write(1, f"{word}\n".encode())


def timespec(seconds):
    return struct.pack("qq", int(seconds), int(seconds % 1 * 1e9))


def times_out(call, result=0, number=None):
    began = time.monotonic()
    as_expected = call() == result and number in (None, ctypes.get_errno())
    return as_expected and time.monotonic() - began > 0.9 * WAIT_MS / 1000


def sem_wait():
    on_release.append(lambda: libc.sem_post(semaphore))
    say("ready")
    return libc.sem_wait(semaphore) == 0


def sem_timedwait():
    return times_out(
        lambda: libc.sem_timedwait(semaphore, timespec(time.time() + WAIT_MS / 1000)), -1, errno.ETIMEDOUT
    )


def futex():
    word, wait = ctypes.byref(ctypes.c_int()), timespec(WAIT_MS / 1000)
    return times_out(lambda: libc.syscall(202, word, 0, 0, wait), -1, errno.ETIMEDOUT)


def nanosleep():
    return times_out(lambda: libc.nanosleep(timespec(WAIT_MS / 1000), None))


def poll():
    return times_out(lambda: libc.poll(None, 0, WAIT_MS))


def ppoll():
    """It waits under a signal mask of its own."""
    return times_out(lambda: libc.ppoll(None, 0, timespec(WAIT_MS / 1000), bytes(128)))


def epoll_wait():
    with select.epoll() as epoll:
        return times_out(lambda: libc.epoll_wait(epoll.fileno(), ctypes.create_string_buffer(12), 1, WAIT_MS))


def sigtimedwait():
    return times_out(lambda: libc.sigtimedwait(bytes(128), None, timespec(WAIT_MS / 1000)), -1, errno.EAGAIN)


def recv():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("qq", 0, 1000 * WAIT_MS))
        return times_out(
            lambda: libc.recv(ours.fileno(), ctypes.create_string_buffer(1), 1, 0), -1, errno.EAGAIN
        )


def endless_epoll_wait():
    reader, writer = os.pipe()
    epoll = select.epoll()
    epoll.register(reader, select.EPOLLIN)
    on_release.append(lambda: os.close(writer))
    say("ready")
    return libc.epoll_wait(epoll.fileno(), ctypes.create_string_buffer(12), 1, -1) == 1


def long_write():
    reader, writer = os.pipe()
    on_release.append(lambda: os.fdopen(reader, "rb").read(1 << 20))
    say("ready")
    return os.write(writer, bytes(1 << 20)) == 1 << 20


def join(timeout_s=None):
    say("ready")
    listener.join(timeout_s)
    return released.is_set()


def timed_join():
    return join(1000)


def queue_get():
    items = queue.SimpleQueue()
    on_release.append(lambda: items.put(True))
    say("ready")
    return items.get()


def registers(function="hold_registers"):
    library = ctypes.CDLL(sys.argv[2])
    on_release.append(lambda: setattr(ctypes.c_int.in_dll(library, "released"), "value", 1))
    for stand_in in (library.spoil, library.deadlock):
        say(ctypes.cast(stand_in, ctypes.c_void_p).value)
    say("ready")
    return library[function]() == 0


def alternate_stack():
    return registers("hold_registers_in_a_handler")


def signals():
    """Each signal comes only once the one before has been handled, so a lost one stops them for good."""
    handled = queue.SimpleQueue()
    signal.signal(signal.SIGUSR2, lambda *_: handled.put(True))

    def send():
        for _ in range(50):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)
            handled.get()

    sender = threading.Thread(target=send)
    sender.start()
    while sender.is_alive():
        sender.join(0.001)
    return True


def listen():
    sys.stdin.read()
    released.set()
    for release in on_release:
        release()


signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGUSR1})
listener = threading.Thread(target=listen)
listener.start()
while not released.is_set():
    unharmed = globals()[sys.argv[1]]() and signal.pthread_sigmask(signal.SIG_BLOCK, ()) == {signal.SIGUSR1}
    say("returned" if unharmed else "harmed")
    time.sleep(0.02)
