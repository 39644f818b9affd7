"""Sockets that a library has opened, by number."""

from memmapdict.system.platforms import current

READABLE, WRITABLE = current.READABLE, current.WRITABLE
new_poll = current.new_poll
keep_socket = current.keep_socket
