"""`robopolicy serve`."""

import os
import threading

import msgspec

from robopolicy import openpi
from robopolicy.cli.arguments import PathArgument, require_positive
from robopolicy.cli.policies import load
from robopolicy.cli.signals import on_termination
from robopolicy.contracts import Observation
from robopolicy_deploy.journal import log
from robopolicy_deploy.server import open_server


class Served(msgspec.Struct):
    address: str

    def __rich__(self) -> str:
        return f"Stopped serving at {self.address}"


def serve(
    policy: PathArgument,
    /,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    deadline: float = 30.0,
    fps: int | None = None,
    instruction: str = "",
) -> Served:
    """Serve a policy to `ws://` clients, ours or openpi's, until interrupted.

    Args:
        policy: a bundle, a run or a LeRobot checkpoint.
        port: 0 takes any that is free.
        host: any address but loopback needs a key in ROBOPOLICY_API_KEY, which clients must then have too.
        deadline: seconds after which a request fails.
        fps: declare the rate of a LeRobot checkpoint.
        instruction: for a policy that reads one, when a request has no prompt.
    """
    require_positive(deadline=deadline, fps=fps)
    actor = load(policy, fps=fps, instruction=instruction)
    actor.sample(Observation.blank(actor.spec, actor.timing))  # The first call is the slowest.
    server = open_server(actor, host, port, os.environ.get(openpi.KEY_VARIABLE), deadline)
    with server, on_termination(lambda: threading.Thread(target=server.shutdown).start()):
        address = "ws://{}:{}".format(*server.socket.getsockname())
        log("serving", f"Serving {policy} at {address}", address=address)
        server.serve_forever()
    return Served(address)
