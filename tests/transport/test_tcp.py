"""A worker's end of its TCP connections."""

import msgspec
import zmq

from orchestrator.transport import curve, sockets, zmq_tcp
from orchestrator.wire.messages import Report
from support import until


def test_a_report_after_the_master_has_hung_up_does_not_block(monkeypatch):
    """A thread that blocked there would keep the worker from ending."""
    monkeypatch.setattr(sockets, "exit_when_disconnected", lambda monitors, explain: None)
    keys = curve.random_keys()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as master:
        master.curve_server, master.curve_secretkey = True, keys.server_secret.encode()
        address = curve.endpoint("127.0.0.1", master.bind_to_random_port("tcp://127.0.0.1"))
        channel = zmq_tcp.TcpWorkerChannel(address, msgspec.structs.asdict(keys), "00")
        channel.send(Report(0, []))
        for _ in range(3):
            master.recv_multipart()
    until(lambda: not channel._reports.poll(0, zmq.POLLOUT), "ZeroMQ to drop the queue")
    assert channel.send(Report(0, [])) is None
    channel._context.destroy()
