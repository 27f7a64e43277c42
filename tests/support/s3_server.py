"""A real S3 server on loopback: SeaweedFS, which checks the signature of every request."""

import json
import os
import random
import shutil
import socket
import subprocess
import time
from urllib.parse import quote

import pytest
from pyarrow import fs

BUCKET = "datasets"
ACCESS_KEY = "test-access-key"
SECRET_KEY = "test/secret+key"  # Real ones have such signs too.
# Any port is free in our namespace. But SeaweedFS also talks to itself through sockets in /tmp
# that are named for its ports, and two runs of the tests must not share those.
PORT = random.SystemRandom().randrange(2000, 6000, 4)


def s3_uri(name, *, bucket=BUCKET, secret_key=SECRET_KEY, port=PORT):
    options = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    return f"s3://{ACCESS_KEY}:{quote(secret_key, safe='')}@{bucket}/{name}?{options}"


@pytest.fixture(scope="session")
def s3(_require_isolation, tmp_path_factory):
    """A function from a name to a URI in an empty bucket, with endpoint, keys and region."""
    if shutil.which("weed") is None:
        reason = "weed is not on PATH; install seaweedfs from conda-forge"
        (pytest.fail if os.environ.get("GYMREPLAY_REQUIRE_S3") else pytest.skip)(reason)
    folder = tmp_path_factory.mktemp("s3")
    keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"]
    command += ["-volume.max=32", "-volume.minFreeSpace=0"]
    command += [f"-master.port={PORT + 1}", f"-volume.port={PORT + 2}", f"-filer.port={PORT + 3}"]
    command += ["-s3", f"-s3.port={PORT}", f"-s3.config={folder / 'users.json'}"]
    log = folder / "log"
    with log.open("wb") as output:
        server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
    try:
        _make_bucket(server, log)
        yield s3_uri
    finally:
        server.kill()
        server.wait()


def _make_bucket(server, log):
    """Returns when the server can store a file."""
    deadline = time.monotonic() + 120
    while True:
        try:
            socket.create_connection(("127.0.0.1", PORT)).close()
            files, _ = fs.FileSystem.from_uri(s3_uri("") + "&allow_bucket_creation=true")
            files.create_dir(BUCKET)
            with files.open_output_stream(f"{BUCKET}/ready") as file:
                file.write(b"ready")
            files.delete_file(f"{BUCKET}/ready")
            return
        except OSError as error:
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"SeaweedFS did not start ({error}):\n{log.read_text()[-3000:]}")
            time.sleep(0.1)
