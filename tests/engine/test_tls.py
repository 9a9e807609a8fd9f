import asyncio
import socket
import ssl
import subprocess

import pytest
from tornado.iostream import IOStream, StreamClosedError

from tests.helpers import ROOT
from wsi.engine import tls


async def connect_streams(certificate_directory):
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(
        certificate_directory / "node.pem", certificate_directory / "node.key"
    )
    client_context = ssl.create_default_context(cafile=certificate_directory / "ca.pem")
    server, client = map(IOStream, socket.socketpair())
    return await asyncio.gather(
        server.start_tls(True, server_context), client.start_tls(False, client_context, "wsi")
    )


def test_broken_connection_does_not_close_other_connections(tmp_path):
    subprocess.run([ROOT / "deploy/make-certificates", tmp_path], check=True)
    tls.isolate_connection_errors()

    async def read_after_broken_pipe():
        server, client = await connect_streams(tmp_path)
        broken_server, broken_client = await connect_streams(tmp_path)
        broken_client.close()
        with pytest.raises(StreamClosedError):
            await broken_server.write(b"lost")
        pending_read = server.read_bytes(4)
        await client.write(b"data")
        try:
            return await pending_read
        finally:
            server.close()
            client.close()

    assert asyncio.run(read_after_broken_pipe()) == b"data"
