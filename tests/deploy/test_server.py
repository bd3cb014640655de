"""openpi's protocol, in both directions."""

import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

import robopolicy
from robopolicy import openpi
from robopolicy.contracts import Observation
from robopolicy.errors import UserError

TASK = "so101-pick-place"
KEY = "a-key-of-some-length"
OPENPI_CLIENT = """
import json, sys, numpy as np
from openpi_client.websocket_client_policy import WebsocketClientPolicy
client = WebsocketClientPolicy("127.0.0.1", int(sys.argv[1]), api_key=sys.argv[2])
image = np.full((224, 224, 3), 90, np.uint8)
seen = {"observation/state": np.arange(6.0), "observation/image": image, "observation/wrist_image": image + 50}
seen["prompt"] = ""
print(json.dumps([np.__version__, client.infer(seen)["actions"].tolist()]))
"""


def test_the_real_openpi_client_gets_the_bundles_actions(bundle_folder):
    words = [Path(sys.executable).with_name("robopolicy"), "serve", bundle_folder, "--port", "0"]
    with subprocess.Popen(
        words, stderr=subprocess.PIPE, text=True, env=os.environ | {openpi.KEY_VARIABLE: KEY}
    ) as server:
        try:
            port = json.loads(server.stderr.readline())["address"].rpartition(":")[2]
            # It needs numpy 1, so it has an environment of its own. It forgets to ask for typing-extensions.
            own = [
                "uv",
                "run",
                "--isolated",
                "--no-project",
                "--with",
                "openpi-client==0.1.2",
                "--with",
                "typing-extensions",
            ]
            client = subprocess.run(
                [*own, "python", "-I", "-c", OPENPI_CLIENT, port, KEY], capture_output=True, text=True
            )
            assert urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz").read() == b"OK\n"
        finally:
            server.terminate()
    assert client.returncode == server.returncode == 0, client.stderr
    version, actions = json.loads(client.stdout)
    images = {
        name: np.full((1, 1, 224, 224, 3), level, np.uint8) for name, level in {"front": 90, "wrist": 140}.items()
    }
    assert version.startswith("1.")
    np.testing.assert_allclose(
        actions, robopolicy.load(bundle_folder).sample(Observation(np.arange(6.0)[None, None], images))[0, 0]
    )


def test_a_served_policy_is_evaluated_exactly_as_it_is_here(served, bundle_folder):
    local = robopolicy.load(bundle_folder)
    remote = robopolicy.load(served(local))
    seen = Observation.blank(local.spec, local.timing, 2)
    assert (remote.spec, remote.timing) == (local.spec, local.timing)
    np.testing.assert_array_equal(remote.sample(seen), local.sample(seen))
    assert robopolicy.evaluate([served(local), bundle_folder], task=TASK, episodes=2).comparisons[0].p_value == 1


def test_a_server_that_says_nothing_of_itself_gets_the_tasks_observations_and_prompt():
    requests = []

    def stock(connection):
        connection.send(openpi.pack({}))
        for message in connection:
            requests.append(openpi.unpack(message))
            if len(requests) == 4:
                connection.send("Traceback (most recent call last):\n  File 'x'\nKeyError: 'image'\n")
            else:
                connection.send(openpi.pack({"actions": np.tile(requests[-1]["observation/state"], (10, 1))}))

    with serve(stock, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(UserError, match=r"reports: KeyError: 'image'$"):
            robopolicy.evaluate([f"ws://127.0.0.1:{server.socket.getsockname()[1]}"], task=TASK, episodes=1)
    assert requests[1]["observation/wrist"].shape == (64, 64, 3) and "red cube" in requests[1]["prompt"]


def test_keys_and_loopback(served, scripted, cli, bundle_folder, monkeypatch):
    assert cli("serve", bundle_folder, "--host", "0.0.0.0").refused(openpi.KEY_VARIABLE)
    address = served(scripted(), key=KEY)
    with pytest.raises(UserError, match=f"401.*{openpi.KEY_VARIABLE}"):
        robopolicy.load(address)
    monkeypatch.setenv(openpi.KEY_VARIABLE, KEY)
    assert robopolicy.load(address).timing.horizon == 16
    with (
        pytest.raises(InvalidStatus, match="403"),
        connect(served(scripted()), origin="http://other.example", proxy=None),
    ):
        pass


def array(**changes):
    fields = {"__ndarray__": True, "data": bytes(24), "dtype": "<f4", "shape": [6]} | changes
    return {name.encode(): value for name, value in fields.items()}


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (b"\xc1", "not a msgpack map"),
        ("text", "not a msgpack map"),
        (b"\x81\xa1a" + b"\x91" * 100_000, "not a msgpack map"),
        (openpi.pack({}), "no 'observation/state'"),
        (openpi.pack({"state": array(dtype="O")}), "plain numbers"),
        (openpi.pack({"state": array(shape=[10**9, 10**9])}), "not a msgpack map"),
        (openpi.pack({"state": np.zeros(5)}), "takes (batch, 1, 6)"),
        (openpi.pack({"state": np.full(6, np.nan)}), "not finite"),
        (openpi.pack({"state": np.ones(6)}), "server's log says why"),
        (openpi.pack({"state": np.full(6, 2)}), "no chunk within 0.2 s"),
    ],
    ids=range(10),
)
def test_a_bad_request_gets_one_line_and_the_server_goes_on(served, scripted, message, words):
    policy = scripted()
    policy.script = lambda chunk: [lambda: chunk, lambda: 1 / 0, lambda: time.sleep(0.3)][
        int(policy.seen[-1].state.max())
    ]()
    address = served(policy, deadline=0.2)
    with connect(address, proxy=None) as connection:
        connection.recv()
        connection.send(message)
        reply = connection.recv()
    assert words in reply and "\n" not in reply and "ZeroDivision" not in reply
    time.sleep(0.15)
    assert robopolicy.load(address).sample(Observation(np.zeros((1, 1, 6)))).shape == (1, 1, 16, 6)


def test_a_message_over_the_cap_is_refused(served, scripted):
    with connect(served(scripted()), proxy=None) as connection, pytest.raises(ConnectionClosed):
        connection.recv()
        connection.send(bytes(openpi.LARGEST_MESSAGE + 1))
        connection.recv()
