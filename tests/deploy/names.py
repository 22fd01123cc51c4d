"""A DNS server on loopback, in which every name has the one address 127.0.0.1."""

import socketserver
import struct
import threading

_IPV4 = b"\0\1"


class NameServer(socketserver.UDPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        query, connection = self.request
        question = query[12 : query.index(0, 12) + 5]  # the name, its type and its class
        known = question[-4:-2] == _IPV4
        header = query[:2] + struct.pack("!5H", 0x8180, 1, known, 0, 0)
        answer = struct.pack("!3HIH4B", 0xC00C, 1, 1, 30, 4, 127, 0, 0, 1)
        connection.sendto(header + question + answer * known, self.client_address)
