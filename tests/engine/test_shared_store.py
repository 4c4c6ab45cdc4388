"""Users share results through a store, and no failure of that store makes a build incorrect or blocks it."""

import base64
import json
import os
import shutil
import ssl
import subprocess
import threading
import time
from compression import zstd
from functools import partial

import numpy as np
import obstore.store
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import bitkiln
from bitkiln.config.options import read_options
from bitkiln.engine.files import compute_digest
from bitkiln.engine.garbage_collection import collect_garbage
from bitkiln.engine.remote.objects import RemoteStore
from bitkiln.engine.remote.signing import write_new_key
from bitkiln.engine.store import LocalStore
from support.models import create_mlp, create_mlp_model
from support.projects import CHECKOUT, Project, select_step_names
from support.servers import (
    ACCESS_KEY,
    HOST,
    SECRET_KEY,
    SHARED_STORE_WARNING,
    SeaweedFs,
    SharedCacheUsers,
    find_free_ports,
    serve_directory,
    wait_until,
)


def add_design(user, seeds=(0, 0, 0), **settings):
    """Write the design `net` in the project ``user``, and return that project."""
    user.write_design("net", create_mlp_model(seeds), **settings)
    return user


def publish_design(users, **settings):
    """Build and publish the design `net` as a new user, and return that user's project."""
    publisher = add_design(users.create_user("publisher", publishes=True), **settings)
    assert SHARED_STORE_WARNING not in publisher.run_doit()
    return publisher


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def bucket_users(request):
    """Users of each type of writable store. Their ``bucket`` accesses its objects directly."""
    if request.param == "s3":
        return request.getfixturevalue("s3_cache_users")
    users = request.getfixturevalue("cache_users")
    users.bucket = obstore.store.LocalStore(users.options["shared"], mkdir=True)
    return users


def read_objects(users, directory):
    """Return the content of each object under ``directory`` in the shared store, by path."""
    paths = [metadata["path"] for metadata in users.bucket.list(f"v1/{directory}").collect()]
    return {path: bytes(users.bucket.get(path).bytes()) for path in paths}


def sign_entry(key_path, body):
    """Return ``body`` signed according to the documented format, independently of bitkiln's code."""
    key = Ed25519PrivateKey.from_private_bytes(base64.urlsafe_b64decode(key_path.read_text().split(":")[1] + "="))
    return base64.urlsafe_b64encode(key.sign(b"bitkiln entry\n" + body)).rstrip(b"=") + b"\n" + body


def find_leaked_secrets(text):
    """Return the test secrets that occur in ``text``."""
    return [secret for secret in (ACCESS_KEY, SECRET_KEY, "hunter2") if secret in text]


def test_second_user_executes_no_step(bucket_users):
    publisher = publish_design(bucket_users, board="mps2-an386")
    reader = add_design(bucket_users.create_user("reader"), board="mps2-an386")
    assert "cached in the shared store" in reader.run_doit("reuse=require")
    assert reader.read_step_names("ran") == set()
    assert reader.read_outputs() == publisher.read_outputs()
    assert "all " in reader.run_doit(env=os.environ | {"BITKILN_SHARED": "/nowhere"})


@pytest.mark.slow
def test_example_hits_the_cache_with_a_different_path_locale_and_time_zone(s3_cache_users, tmp_path):
    publisher = s3_cache_users.create_user("publisher", publishes=True)
    reader = s3_cache_users.create_user("deep/in/a päth")
    (tmp_path / "home").mkdir()
    reader.environment |= {"HOME": str(tmp_path / "home"), "LC_ALL": "tr_TR.UTF-8", "TZ": "Asia/Kathmandu", "PATH": ""}
    for user in publisher, reader:
        shutil.copytree(CHECKOUT / "configs", user.root / "configs", dirs_exist_ok=True)
        user.run_doit("bitfile:digits-icebreaker", "firmware:digits-mcu")
    assert reader.read_step_names("ran") == {"import:data"}
    assert not list((tmp_path / "home").iterdir())  # any tool would have created its cache there
    actual, expected = reader.read_outputs(), publisher.read_outputs()
    assert actual.items() <= expected.items()
    products = {name for name in expected if name.split("/")[1] in ("bitfile", "firmware")}
    assert {"digits-icebreaker/bitfile/manifest.json", "digits-mcu/firmware/digits-mcu.elf"} <= products
    assert products <= actual.keys()
    assert not [name for name in actual if name.endswith("netlist.json")]


def test_only_the_selected_stage_is_downloaded(cache_users):
    publisher = publish_design(cache_users, board="mps2-an386")
    library_digest = compute_digest(publisher.read_outputs()["net/csim/library/library.so"])
    with serve_directory(cache_users.options["shared"]) as server:
        reader = add_design(cache_users.create_user("reader", shared=server.url), board="mps2-an386")
        reader.run_doit("firmware:net")
        assert reader.read_step_names("ran") == set()
        assert not [path for path in server.requested_paths if library_digest in path]
        assert len(server.requested_paths) == len(set(server.requested_paths))
        server.requested_paths.clear()
        reader.run_doit("firmware:net")
        assert (server.requested_paths, reader.read_step_names("cached")) == ([], set())
        reader.run_doit()
    assert reader.read_step_names("ran") == set()
    assert reader.read_outputs() == publisher.read_outputs()


def test_deferred_download_deletes_the_outdated_output(cache_users):
    reader = add_design(cache_users.create_user("reader"), (1, 1, 1), board="mps2-an386")
    reader.run_doit()
    publisher = publish_design(cache_users, board="mps2-an386")
    add_design(reader, board="mps2-an386").run_doit("firmware:net")
    assert reader.read_outputs().items() < publisher.read_outputs().items()


def test_python_api_uses_the_shared_store(cache_users, monkeypatch):
    publish_design(cache_users)
    monkeypatch.chdir(cache_users.create_user("reader").root)
    builder, expected = create_mlp()
    monkeypatch.setenv("BITKILN_CACHE", "empty")
    design = bitkiln.build(builder.to_model(expected))
    assert select_step_names(design.steps, "ran") == set()
    for engine in "csim", "reference":
        np.testing.assert_array_equal(design.predict(builder.input_values, engine), expected.value)
    assert design.trace(builder.input_values)["fc1"].source is not None


def replace_outputs(users, body):
    """Return the unsigned entry ``body`` with every output replaced by an incorrect blob, which is uploaded."""
    entry, content = json.loads(body), b"incorrect"
    digest = compute_digest(content)
    users.bucket.put(f"v1/blobs/{digest[:2]}/{digest}", zstd.compress(content))
    return json.dumps(entry | {"outputs": dict.fromkeys(entry["outputs"], (digest, len(content)))}).encode()


def modify_after_signing(users, body):
    return sign_entry(users.key_path, body).replace(body, replace_outputs(users, body))


def sign_with_untrusted_key(users, body):
    return sign_entry(users.directory / "untrusted.key", replace_outputs(users, body))


def replace_action_key(users, body):
    return sign_entry(users.key_path, json.dumps(json.loads(replace_outputs(users, body)) | {"key": "0" * 64}).encode())


def add_output_path(path_template, users, body):
    entry = json.loads(body)
    entry["outputs"][path_template.format(users.directory)] = next(iter(entry["outputs"].values()))
    return sign_entry(users.key_path, json.dumps(entry).encode())


def replace_format_version(users, body):
    return sign_entry(users.key_path, replace_outputs(users, body).replace(b'"v1"', b'"v9"'))


INVALID_ENTRIES = {
    "unsigned": (replace_outputs, "signature"),
    "modified": (modify_after_signing, "signature"),
    "untrusted signer": (sign_with_untrusted_key, "signature"),
    "wrong action key": (replace_action_key, "key mismatch"),
    "path traversal": (partial(add_output_path, "../../../../escaped"), "is not inside the output directory"),
    "absolute path": (partial(add_output_path, "{}/escaped"), "is not inside the output directory"),
    "newer format": (replace_format_version, "format"),
}


@pytest.mark.parametrize("case", INVALID_ENTRIES)
def test_invalid_entries_are_rejected(bucket_users, case):
    publisher, (corrupt_entry, message) = publish_design(bucket_users), INVALID_ENTRIES[case]
    write_new_key(bucket_users.directory / "untrusted.key")
    for path, content in read_objects(bucket_users, "entries").items():
        body = content.partition(b"\n")[2]
        assert sign_entry(bucket_users.key_path, body) == content
        bucket_users.bucket.put(path, corrupt_entry(bucket_users, body))
    reader = add_design(bucket_users.create_user("reader"))
    output = reader.run_doit()
    assert output.count(SHARED_STORE_WARNING) == 1 and message in output
    assert reader.read_step_names("ran") == publisher.read_step_names("ran")
    assert reader.read_outputs() == publisher.read_outputs()
    assert not list(bucket_users.directory.rglob("escaped"))
    assert "objects are corrupt" in publisher.run_bitkiln("cache", "verify", "--shared", expect_failure=True)


BLOB_CORRUPTIONS = {
    "modified": lambda compressed: zstd.compress(zstd.decompress(compressed)[:-1] + b"?"),
    "truncated": lambda compressed: compressed[: len(compressed) // 2],
    "oversized": lambda compressed: zstd.compress(bytes(2**24)),
    "missing": None,
}


@pytest.mark.parametrize("case", BLOB_CORRUPTIONS)
def test_corrupt_blobs_are_rejected_and_republished(bucket_users, case):
    publisher = publish_design(bucket_users, board="mps2-an386")
    for path, content in read_objects(bucket_users, "blobs").items():
        if corrupt_blob := BLOB_CORRUPTIONS[case]:
            bucket_users.bucket.put(path, corrupt_blob(content))
        else:
            bucket_users.bucket.delete(path)
    assert "objects are corrupt" in publisher.run_bitkiln("cache", "verify", "--shared", expect_failure=True)
    # The firmware's dependencies are cache hits until their files are read.
    second = add_design(bucket_users.create_user("second", publishes=True), board="mps2-an386")
    assert second.run_doit("firmware:net").count(SHARED_STORE_WARNING) == 1
    assert second.read_outputs().items() <= publisher.read_outputs().items()
    second.run_doit()
    assert second.read_outputs() == publisher.read_outputs()
    publisher.run_bitkiln("cache", "verify", "--shared")


def test_trusted_keys_are_per_project(cache_users):
    directory, publisher = cache_users.directory, publish_design(cache_users)
    reader = add_design(cache_users.create_user("reader"))
    reader.run_doit()
    other = add_design(cache_users.create_user("other", trust=[write_new_key(directory / "other.key")]))
    other.environment["BITKILN_CACHE"] = str(shutil.copytree(directory / "reader.store", directory / "copy"))
    other.run_doit()
    assert other.read_step_names("ran") == publisher.read_step_names("ran")

    (reader.root / "bitkiln.yaml").unlink()
    assert "no longer trusted" in reader.run_doit()
    assert reader.read_step_names("ran") == publisher.read_step_names("ran")


def test_only_publishers_upload_and_only_locally_built_results(cache_users):
    cache_users.bucket = obstore.store.LocalStore(cache_users.options["shared"], mkdir=True)
    first = add_design(cache_users.create_user("first"))
    first.run_doit()
    assert read_objects(cache_users, "") == {}
    first.environment["BITKILN_SIGNING_KEY"] = cache_users.key_path.read_text()
    first.run_doit()
    assert first.read_step_names("ran", "cached") == set()
    expected = read_objects(cache_users, "")

    write_new_key(cache_users.directory / "other.key")
    second = add_design(cache_users.create_user("second"))
    second.environment["BITKILN_SIGNING_KEY"] = str(cache_users.directory / "other.key")
    second.run_doit("reuse=require")
    assert read_objects(cache_users, "") == expected


@pytest.mark.parametrize("failure", ["unreachable", "unresponsive", "slow", "status 503", "status 403"])
def test_store_failure_causes_one_warning(cache_users, failure):
    build_finished = threading.Event()
    interceptors = {
        "unresponsive": lambda request: 500 if build_finished.wait() else None,
        "slow": lambda request: 500 if build_finished.wait(0.7) else None,
        "status 503": lambda request: 503,
        "status 403": lambda request: 403,
    }
    with serve_directory(cache_users.directory, interceptors.get(failure)) as server:
        endpoint = f"http://{HOST}:{find_free_ports(1)[0]}" if failure == "unreachable" else server.url
        options = {"shared": "s3://team", "endpoint": endpoint, "credentials": "environment", "timeout": 1}
        user = add_design(cache_users.create_user("user", publishes=True, **options))
        try:
            output = user.run_doit()
        finally:
            build_finished.set()
    assert output.count(SHARED_STORE_WARNING) == 1 and not find_leaked_secrets(output)
    assert user.read_step_names("ran") and len(server.requested_paths) < len(user.read_step_names("ran"))


def test_full_store_is_still_read(cache_users):
    publish_design(cache_users)
    with serve_directory(cache_users.directory, lambda request: 507 if request.command == "PUT" else None) as server:
        options = {"shared": "s3://shared", "endpoint": server.url, "credentials": "environment"}
        second = add_design(cache_users.create_user("second", publishes=True, **options), (0, 0, 1))
        output = second.run_doit()
    assert output.count(SHARED_STORE_WARNING) == 1 and "507" in output
    assert "csim:library" in second.read_step_names("cached")


def test_unresponsive_mount_times_out(cache_users):
    publish_design(cache_users)
    for path in list(filter(os.path.isfile, (cache_users.directory / "shared/v1/entries").rglob("*"))):
        path.unlink()
        os.mkfifo(path)  # opening a FIFO that has no writer blocks, like a call on an unreachable NFS mount
    assert add_design(cache_users.create_user("reader", timeout=0.5)).run_doit().count(SHARED_STORE_WARNING) == 1


def test_credentials_are_read_only_from_the_configured_source(cache_users):
    directory, headers = cache_users.directory, []
    with (
        serve_directory(directory, lambda request: headers.append(request.headers["Authorization"])) as server,
        serve_directory(directory) as unconfigured_server,
    ):
        (directory / "aws").write_text("[ci]\r\naws_access_key_id = FROM_FILE\r\naws_secret_access_key = hunter2%\r\n")
        access_keys = {None: None, "environment": ACCESS_KEY, str(directory / "aws"): "FROM_FILE"}
        for index, (source, expected) in enumerate(access_keys.items()):
            options = {"shared": "s3://team", "endpoint": server.url, "credentials": source, "profile": "ci"}
            user = add_design(cache_users.create_user(f"user{index}", **options))
            for name in "ENDPOINT", "ENDPOINT_URL", "ENDPOINT_URL_S3", "METADATA_ENDPOINT":
                user.environment[f"AWS_{name}"] = unconfigured_server.url
            headers.clear()
            user.run_doit("import:net")
            assert {header.split("=")[1].split("/")[0] if header else None for header in headers} == {expected}
        user.environment["BITKILN_PROFILE"] = "other"
        assert "profile 'other'" in add_design(user, (1, 0, 0)).run_doit("import:net")
    assert unconfigured_server.requested_paths == []


@pytest.mark.slow
def test_https_verifies_the_certificate_and_sends_the_token(cache_users, find_executable):
    directory, publisher = cache_users.directory, publish_design(cache_users)
    arguments = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST} -addext"
    arguments += " basicConstraints=CA:FALSE -out cert.pem -keyout key.pem"
    subprocess.run([find_executable("openssl"), *arguments.split()], check=True, capture_output=True, cwd=directory)
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.load_cert_chain(directory / "cert.pem", directory / "key.pem")

    def check_token(request):
        return None if request.headers["Authorization"] == "Bearer hunter2" else 401

    with serve_directory(cache_users.options["shared"], check_token, tls_context) as server:
        reader = add_design(cache_users.create_user("reader", shared=server.url, credentials="environment"))
        reader.environment["BITKILN_TOKEN"] = "hunter2"
        assert "certificate" in reader.run_doit("reuse=require", expect_failure=True).lower()
        reader.environment["SSL_CERT_FILE"] = str(directory / "cert.pem")
        reader.run_doit("reuse=require")
    assert reader.read_outputs() == publisher.read_outputs()


@pytest.mark.parametrize(
    ("options", "environment", "message"),
    [
        ({"shared": f"https://me:hunter2@{HOST}/x"}, {}, "password or token"),
        ({"shared": f"https://{HOST}/x?token=hunter2"}, {}, "password or token"),
        ({"shared": "ftp://x"}, {}, "a URL that starts with"),
        ({"trust": ["ed25519-secret:hunter2"]}, {}, "entry 1 is not a public key"),
        ({}, {"BITKILN_SIGNING_KEY": "hunter2"}, "is neither a key"),
        ({"cache_size": "lots"}, {}, "such as 500 MB"),
        ({"shard": "x"}, {}, "Did you mean 'shared'"),
        ({"shared": None, "scheduler": f"tcp://{HOST}:1"}, {}, "requires `shared`"),
    ],
)
def test_invalid_options_are_reported_without_secrets(cache_users, options, environment, message):
    output = add_design(cache_users.create_user("user", **options)).run_doit(
        expect_failure=True, env=os.environ | environment
    )
    assert message in output and not find_leaked_secrets(output)


@pytest.mark.slow
def test_no_secret_is_stored(s3_cache_users):
    publisher = publish_design(s3_cache_users, board="mps2-an386")
    paths = [*publisher.root.rglob("*"), *(s3_cache_users.directory / "publisher.store").rglob("*")]
    contents = [path.read_bytes() for path in paths if path.is_file()]
    text = b"".join([*contents, *read_objects(s3_cache_users, "entries").values()]).decode("latin-1")
    assert not find_leaked_secrets(text) and s3_cache_users.key_path.read_text().split(":")[1].strip() not in text
    publisher.environment["AWS_SECRET_ACCESS_KEY"] = "hunter2"
    output = add_design(publisher, (1, 0, 0)).run_doit()
    assert "403" in output and not find_leaked_secrets(output)


def build_without_shared_store(directory, seeds):
    """Return the outputs of the design `net` in a new project under ``directory``."""
    project = add_design(Project(directory / f"unshared{seeds}"), seeds)
    project.run_doit()
    return project.read_outputs()


@pytest.mark.slow
def test_eight_publishers_run_concurrently_with_garbage_collection(bucket_users):
    users = [
        add_design(bucket_users.create_user(f"user{index}", publishes=True, timeout=300), (index % 2, 0, 0))
        for index in range(8)
    ]
    for user in users[4:]:
        user.environment["BITKILN_CACHE"] = users[0].environment["BITKILN_CACHE"]
    expected = [build_without_shared_store(bucket_users.directory, (seed, 0, 0)) for seed in range(2)]
    for collects_garbage in False, True:
        processes = [
            user.start_process("-a") if collects_garbage and index % 3 else user.start_process()
            for index, user in enumerate(users)
        ]
        while collects_garbage and any(process.poll() is None for process in processes):
            users[0].run_bitkiln("cache", "gc", "--max-size", "0B")
            users[0].run_bitkiln("cache", "gc", "--shared", "--max-age", "1s")
        outputs = [process.communicate()[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * 8, outputs
        assert [user.read_outputs() for user in users] == expected * 4
        if not collects_garbage:
            assert SHARED_STORE_WARNING not in "".join(outputs)
            users[0].run_bitkiln("cache", "verify", "--shared")
            add_design(bucket_users.create_user("reader"), (1, 0, 0)).run_doit("reuse=require")
            for user in users:
                shutil.rmtree(user.root / "artifacts")


@pytest.mark.slow
def test_uploads_resume_after_the_server_is_killed(find_executable, tmp_path):
    (tmp_path / "server").mkdir()
    server = SeaweedFs(find_executable("weed"), tmp_path / "server")
    try:
        users = SharedCacheUsers(tmp_path, **server.get_options("cache"))
        publisher = add_design(users.create_user("publisher", publishes=True), board="mps2-an386")
        process = publisher.start_process()
        wait_until(lambda: server.open_bucket("cache").list("v1/entries").collect())
        server.daemon.kill()
        assert process.communicate()[0].count(SHARED_STORE_WARNING) == 1 and process.returncode == 0
        server.start_daemon()
        second = add_design(users.create_user("second"), board="mps2-an386")
        second.run_doit()
        assert second.read_outputs() == publisher.read_outputs() and second.read_step_names("ran")
        assert SHARED_STORE_WARNING not in publisher.run_doit()  # uploads the remaining results
        third = add_design(users.create_user("third"), board="mps2-an386")
        third.run_doit()
        assert third.read_outputs() == publisher.read_outputs()
        assert len(third.read_step_names("ran")) < len(second.read_step_names("ran"))
    finally:
        server.daemon.kill()


def test_garbage_collection_limits_age_and_size(bucket_users):
    publisher = publish_design(bucket_users)
    time.sleep(2.1)  # S3's timestamps have a resolution of one second
    start_time = time.time()
    publisher.write_design("net", create_mlp_model([5], sizes=(5, 3)))
    publisher.run_doit("-a")
    for flags in [], ["--shared"]:
        output = publisher.run_bitkiln("cache", "gc", "--max-age", "1h", "--max-size", "1 GB", *flags)
        assert "Deleted 0 objects" in output
    with pytest.MonkeyPatch.context() as patch:
        for name, value in publisher.environment.items():
            patch.setenv(name, value)
        for store in LocalStore(bucket_users.directory / "publisher.store"), RemoteStore(read_options(publisher.root)):
            assert collect_garbage(store, max_age=time.time() - start_time + 1.05)
            assert len(list(store.list_objects("entries"))) == len(publisher.read_step_names("ran"))
    reader = bucket_users.create_user("reader")
    reader.write_design("net", create_mlp_model([5], sizes=(5, 3)))
    reader.run_doit("reuse=require")
    add_design(reader).run_doit("reuse=require", expect_failure=True)
    publisher.run_bitkiln("cache", "gc", "--shared", "--max-size", "5kB")
    assert 0 < sum(map(len, read_objects(bucket_users, "").values())) <= 5000
    publisher.run_bitkiln("cache", "verify", "--shared")
