"""Publishing after deletions, and S3 servers with restricted permissions or features."""

import shutil
from pathlib import Path

import pytest

from support.models import create_mlp_model
from support.servers import SHARED_STORE_WARNING, serve_restricted_s3


def create_user_with_design(users, name, seeds=(0, 0), sizes=(4, 3, 2), **options):
    user = users.create_user(name, **options)
    user.write_design("net", create_mlp_model(seeds, sizes))
    return user


def read_modification_times(users):
    paths = filter(Path.is_file, Path(users.options["shared"]).rglob("*"))
    return {path: path.stat().st_mtime_ns for path in paths}


@pytest.mark.parametrize("deletion", ["gc", "verify", "rmtree"])
def test_publisher_restores_deleted_results(cache_users, deletion):
    publisher = create_user_with_design(cache_users, "publisher", publishes=True)
    store = Path(cache_users.options["shared"])
    publisher.run_doit()
    expected = read_modification_times(cache_users)
    administrator = cache_users.create_user("administrator")
    if deletion == "gc":
        administrator.run_bitkiln("cache", "gc", "--shared", "--max-size", "0B")
    elif deletion == "verify":
        shutil.rmtree(store / "v1/blobs")
        administrator.run_bitkiln("cache", "verify", "--shared", "--delete")
    else:
        shutil.rmtree(store / "v1")
    assert SHARED_STORE_WARNING not in publisher.run_doit()
    assert publisher.read_step_names("ran", "cached") == set()
    assert read_modification_times(cache_users).keys() == expected.keys()
    create_user_with_design(cache_users, "reader").run_doit("reuse=require")

    expected = read_modification_times(cache_users)
    publisher.run_doit()
    assert read_modification_times(cache_users) == expected


def test_403_without_list_permission_is_a_miss(cache_users):
    sizes = (300, 100, 2)  # a model blob above 64 KiB, whose upload is preceded by a HEAD request
    with serve_restricted_s3(cache_users.directory, may_list=False) as options:
        publisher = create_user_with_design(cache_users, "publisher", sizes=sizes, publishes=True, **options)
        assert SHARED_STORE_WARNING not in publisher.run_doit()
        reader = create_user_with_design(cache_users, "reader", (0, 1), sizes, **options)
        assert SHARED_STORE_WARNING not in reader.run_doit()
    assert "import:result" in reader.read_step_names("ran")
    assert "csim:library" in reader.read_step_names("cached")


@pytest.mark.parametrize(("credentials", "publishes"), [("environment", False), ("environment", True), (None, False)])
def test_wrong_or_missing_credentials_are_reported(cache_users, credentials, publishes):
    with serve_restricted_s3(cache_users.directory, may_list=False) as options:
        options["credentials"] = credentials
        user = create_user_with_design(cache_users, "user", publishes=publishes, **options)
        user.environment["AWS_ACCESS_KEY_ID"] = "revoked"
        output = user.run_doit("import:net")
    assert output.count(SHARED_STORE_WARNING) == 1 and "403 Forbidden InvalidAccessKeyId" in output


def test_garbage_collection_works_without_bulk_delete(cache_users):
    create_user_with_design(cache_users, "publisher", publishes=True).run_doit("import:net")
    with serve_restricted_s3(cache_users.directory, may_list=True) as options:
        administrator = cache_users.create_user("administrator", **options)
        output = administrator.run_bitkiln("cache", "gc", "--shared", "--max-age", "1d")
    assert "0 entries and 0 blobs" in output
    assert [path.name for path in read_modification_times(cache_users)] == ["generation"]
