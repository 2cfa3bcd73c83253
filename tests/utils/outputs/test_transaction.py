import json
import random
from contextlib import suppress

import pytest
from fault_injection import (
    Fault,
    assert_atomic,
    inject_fault,
    snapshot_directory,
    snapshot_published_files,
)

from mmsmile.utils.errors import UserError
from mmsmile.utils.hashing import digest_file
from mmsmile.utils.outputs.generated_images import OUTPUT_MARKER
from mmsmile.utils.outputs.transaction import stage_outputs

OLD_FILES = {"a.txt": "old", "same.txt": "same", "stale/b.txt": "old"}
NEW_FILES = {"a.txt": "new", "same.txt": "same", "added/c.txt": "new"}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def publish_files(directory, files, command="command"):
    with stage_outputs(directory, command) as stage:
        write_files(stage.path, files)


def read_visible_files(directory):
    files = snapshot_directory(directory).items()
    return {name: data.decode() for name, data in files if not name.startswith(".")}


def test_run_replaces_only_the_previous_run_of_its_command(tmp_path):
    publish_files(tmp_path, OLD_FILES)
    publish_files(tmp_path, {"other.txt": "other"}, "other")
    write_files(tmp_path, {"notes.txt": "user"})
    publish_files(tmp_path, NEW_FILES)
    assert read_visible_files(tmp_path) == NEW_FILES | {"other.txt": "other", "notes.txt": "user"}
    assert not (tmp_path / "stale").exists()
    assert not list(tmp_path.glob("*.staging"))


def test_user_files_and_edited_outputs_are_never_replaced(tmp_path):
    publish_files(tmp_path, OLD_FILES)
    user_files = {"a.txt": "edited", "stale/b.txt": "edited", "added/c.txt": "user"}
    write_files(tmp_path, user_files)
    for name in (*user_files, "a.txt/child"):
        with (
            pytest.raises(UserError, match="Cannot overwrite"),
            stage_outputs(tmp_path, "command") as stage,
        ):
            stage.require_replaceable(["same.txt", "absent.txt", name])
    publish_files(tmp_path, NEW_FILES)
    renamed = {"a_2.txt": "new", "added/c_2.txt": "new", "same.txt": "same"}
    assert read_visible_files(tmp_path) == user_files | renamed


def test_failure_creates_no_directory(tmp_path):
    with pytest.raises(RuntimeError), stage_outputs(tmp_path / "a/b", "command") as stage:
        write_files(stage.path, NEW_FILES)
        raise RuntimeError
    assert not list(tmp_path.iterdir())


def test_fault_at_any_operation_leaves_the_old_files_or_the_new(tmp_path):
    publish_files(tmp_path, OLD_FILES)
    assert_atomic(lambda: publish_files(tmp_path, NEW_FILES), tmp_path)


def test_next_run_recovers_from_a_kill_at_any_operation(tmp_path):
    publish_files(tmp_path / "reference", OLD_FILES)
    old_files = snapshot_directory(tmp_path / "reference")
    with inject_fault(Fault(tmp_path)) as counter:
        publish_files(tmp_path / "reference", NEW_FILES)
    new_files = snapshot_directory(tmp_path / "reference")
    generator = random.Random(0)
    mixed_count = 0
    for index in range(counter.operation_count):
        directory = tmp_path / str(index)
        publish_files(directory, OLD_FILES)
        with suppress(SystemExit), inject_fault(Fault(tmp_path, index, SystemExit(), True)):
            publish_files(directory, NEW_FILES)
        mixed_count += snapshot_published_files(directory) not in (old_files, new_files)
        # The first recovery is killed as well.
        for fault in (
            Fault(tmp_path, generator.randrange(20), SystemExit(), True),
            Fault(tmp_path),
        ):
            with suppress(SystemExit), inject_fault(fault), stage_outputs(directory, "command"):
                raise SystemExit
        assert snapshot_directory(directory) in (old_files, new_files)
    assert mixed_count


def test_concurrent_runs_cannot_share_a_directory(tmp_path):
    with stage_outputs(tmp_path, "command") as stage:
        write_files(stage.path, OLD_FILES)
        with pytest.raises(UserError, match="Another process is writing"):
            publish_files(tmp_path, NEW_FILES)
    assert read_visible_files(tmp_path) == OLD_FILES


def test_directory_with_user_images_is_not_marked(tmp_path):
    write_files(tmp_path, {"pictures/photo.jpg": "user"})
    for name in ("first.jpg", "second.jpg"):
        with stage_outputs(tmp_path, "command") as stage:
            (stage.create_image_directory("pictures") / name).touch()
    assert sorted(read_visible_files(tmp_path)) == [
        "pictures/photo.jpg",
        f"pictures_2/{OUTPUT_MARKER}",
        "pictures_2/second.jpg",
    ]


def test_manifest_cannot_remove_files_outside_its_directory(tmp_path):
    write_files(tmp_path, {"outside.txt": "user"})
    path = tmp_path / "outside.txt"
    files = dict.fromkeys(["../outside.txt", str(path)], digest_file(path))
    manifest = json.dumps({"format_version": 1, "files": files})
    write_files(tmp_path, {"output/.mmsmile-command.json": manifest})
    publish_files(tmp_path / "output", NEW_FILES)
    assert path.read_text() == "user"
