"""A folder of checkpoints: its lock, its permissions, and what happens when it is moved from under a run."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

import stores
from funnet.io import checkpoints as module
from funnet.io.run import arrays_of
from stores import files_of_at_most, run_at, store

WEIGHTS = {"w": jnp.arange(4.0), "b": jnp.ones(3, jnp.int8)}


def names(*steps):
    return [f"step-{step:09}.safetensors" for step in steps]


def listed(folder):
    return sorted(os.listdir(folder))


def assert_taken(folder):
    with (
        pytest.raises(BlockingIOError, match=f"another run is keeping its checkpoints in {folder}"),
        store(folder),
    ):
        pass


def test_a_second_run_is_refused_until_the_first_has_ended(tmp_path):
    (tmp_path / "link").symlink_to(folder := tmp_path / "run")
    with pytest.raises(ZeroDivisionError), store(tmp_path / "link") as first:
        assert_taken(folder)
        assert_taken(folder)  # A refusal leaves the lock as it was.
        first.keep(run_at(1, WEIGHTS))
        raise ZeroDivisionError
    assert listed(folder) == names(1)
    with store(folder) as second:
        assert second.restored(run_at(0, WEIGHTS)).steps == 1


@pytest.mark.slow
def test_a_killed_run_frees_its_folder_although_its_worker_lives_on(tmp_path):
    command = [sys.executable, stores.__file__, "hold_with_a_worker", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "forked\n"
        assert_taken(tmp_path)
        process.kill()
        process.wait()
        (tmp_path / ".checkpoint.part").write_text("what a kill leaves")
        with store(tmp_path):
            assert_taken(tmp_path)
        process.stdin.close()
        assert process.stdout.readline() == "outlived\n"
    assert listed(tmp_path) == []


def test_a_file_system_without_locks_still_serves(tmp_path, monkeypatch):
    def unsupported(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with store(tmp_path) as checkpoints:
        checkpoints.keep(run_at(1, WEIGHTS))
    assert listed(tmp_path) == names(1)


def test_a_lock_that_fails_on_another_user_s_file_is_no_licence_to_go_on(tmp_path, monkeypatch):
    def as_on_nfs(file, operation):
        if not file.writable():
            raise OSError(errno.EBADF, "Bad file descriptor")

    (tmp_path / ".lock").touch()
    monkeypatch.setattr("os.access", lambda path, mode: path.name != ".lock")
    monkeypatch.setattr("fcntl.flock", as_on_nfs)
    with (
        pytest.raises(OSError, match=r"lock is read-only for this user; if none is, delete"),
        store(tmp_path),
    ):
        pass
    assert listed(tmp_path) == [".lock"]


@pytest.mark.parametrize("step", [1, 2], ids=["the same step", "a later step"])
def test_a_deleted_folder_is_made_and_locked_again(tmp_path, step):
    with store(folder := tmp_path / "runs/first") as checkpoints:
        checkpoints.keep(run_at(1, WEIGHTS))
        shutil.rmtree(tmp_path / "runs")
        checkpoints.keep(run_at(step, WEIGHTS))
        assert_taken(folder)
    assert listed(folder) == names(step)


def test_a_deleted_folder_that_another_run_has_taken_is_left_to_it(tmp_path):
    with store(folder := tmp_path / "run") as first:
        first.keep(run_at(1, WEIGHTS))
        shutil.rmtree(folder)
        with store(folder), pytest.warns(UserWarning, match="another run.*no checkpoint to fall back on"):
            first.keep(run_at(2, WEIGHTS))
    assert listed(folder) == []


def test_a_relative_folder_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    with store("run") as checkpoints:
        monkeypatch.chdir("elsewhere")
        checkpoints.keep(run_at(1, WEIGHTS))
    assert (listed(tmp_path / "run"), listed(tmp_path / "elsewhere")) == (names(1), [])


def test_the_warning_calls_earlier_checkpoints_intact_only_if_they_are_there(tmp_path):
    def fail(step, claim):
        with pytest.warns(UserWarning, match=f"File too large.*{claim}"), files_of_at_most(10):
            checkpoints.keep(run_at(step, WEIGHTS))

    with store(tmp_path) as checkpoints:
        fail(1, "no checkpoint to fall back on")
        checkpoints.keep(run_at(1, WEIGHTS))
        fail(2, "the earlier ones are intact")
        shutil.rmtree(tmp_path)
        fail(3, "no checkpoint to fall back on")


def test_a_new_checkpoint_has_the_mode_of_the_one_before(tmp_path):
    with store(tmp_path) as checkpoints:
        checkpoints.keep(run_at(1, WEIGHTS))
    (tmp_path / names(1)[0]).chmod(0o640)
    with store(tmp_path) as checkpoints:
        checkpoints.restored(run_at(0, WEIGHTS))
        for step in 2, 3:
            checkpoints.keep(run_at(step, WEIGHTS))
    assert listed(tmp_path) == names(2, 3)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_the_checksum_is_that_of_format_1(tmp_path):
    with store(tmp_path) as checkpoints:
        checkpoints.keep(run_at(1, WEIGHTS))
    with safetensors.safe_open(tmp_path / names(1)[0], "numpy") as file:
        header = file.metadata()
    written = header.pop("funnet.sha256")
    content = json.dumps(sorted(header.items())).encode()
    content += (
        b'["weights/b", "int8", [3]]\1\1\1["weights/w", "float32", [4]]' + np.arange(4, dtype="<f4").tobytes()
    )
    assert written == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize(
    ("written", "wanted", "fault"),
    [
        ({"best": jnp.ones(2)}, {}, "best is extra"),
        ({}, {"best": jnp.ones(2)}, "best is missing"),
        ({"best": jnp.ones(2)}, {"best": jnp.ones(2, int)}, "best is float32, not int32"),
    ],
)
def test_every_part_of_a_run_is_compared(tmp_path, monkeypatch, written, wanted, fault):
    with store(tmp_path) as checkpoints:
        monkeypatch.setattr(module, "arrays_of", lambda run: arrays_of(run) | written)
        checkpoints.keep(run_at(1, WEIGHTS))
        monkeypatch.setattr(module, "arrays_of", lambda run: arrays_of(run) | wanted)
        with pytest.raises(ValueError, match=f"different run: {fault}"):
            checkpoints.restored(run_at(0, WEIGHTS))
