"""Transactional writes of a command's output files, with a manifest of the generated ones.

    with stage_outputs(output_directory, "predict") as stage:
        stage.require_replaceable(["predictions.json"])  # Before the slow work.
        write_json(stage.path / "predictions.json", content)

On success, every file under `stage.path` moves to the same relative path in `output_directory`,
and the files of the command's previous run are removed. On failure, nothing there changes.

A manifest in `output_directory` holds the SHA-256 of each published file. A file that it does not
list, or that was edited since, belongs to the user and is never replaced or removed.
"""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from mmsmile.utils.errors import UserError
from mmsmile.utils.files import read_typed_json, write_json
from mmsmile.utils.hashing import digest_file
from mmsmile.utils.outputs.generated_images import OUTPUT_MARKER

logger = logging.getLogger(__name__)

MANIFEST_VERSION = 1
STAGING_SUFFIX = ".staging"
# Exists while files are being moved, and lists the new ones.
JOURNAL_FILE = "journal.json"


class _Manifest(msgspec.Struct):
    """`files` maps a POSIX path, relative to the output directory, to the file's SHA-256."""

    format_version: int
    files: dict[str, str]


class OutputStage:
    """One run's unpublished files. `stage_outputs` creates it.

    Args:
        output_directory: The absolute path of the directory that receives the files.
        private_directory: A locked directory for the staged files, the backups and the journal.
        manifest_name: The path of the manifest, relative to `output_directory`.

    Attributes:
        path: The staging directory, in which the command writes them.
        has_manifest: Whether an earlier run left a manifest. Releases up to 0.2.0 wrote none.
    """

    def __init__(self, output_directory: Path, private_directory: Path, manifest_name: str) -> None:
        self.output_directory = output_directory
        self.path = private_directory / "staged"
        self._backup_directory = private_directory / "backup"
        self._journal_path = private_directory / JOURNAL_FILE
        self._manifest_name = manifest_name
        # A process that was killed while publishing has left its journal.
        self._roll_back()
        self._delete_private_files()
        self.path.mkdir()
        self.has_manifest = (output_directory / manifest_name).exists()
        self._previous_digests = _read_digests(output_directory / manifest_name)
        self._retained_paths: set[Path] = set()

    @property
    def has_previous_outputs(self) -> bool:
        """Whether publishing would replace or remove a file."""
        return any(map(self.is_generated, self._previous_digests))

    def is_generated(self, name: str) -> bool:
        """Check a file against the previous run's manifest.

        Args:
            name: A POSIX path relative to `output_directory`.

        Returns:
            Whether the file is an unedited output of the previous run.
        """
        digest = self._previous_digests.get(name)
        return digest is not None and _has_digest(self.output_directory / name, digest)

    def adopt_files(self, paths: Iterable[Path]) -> None:
        """Treat files that no manifest lists as outputs of the previous run.

        Args:
            paths: Files under `output_directory`. Missing ones are skipped.
        """
        for path in filter(Path.is_file, paths):
            name = path.relative_to(self.output_directory).as_posix()
            self._previous_digests[name] = digest_file(path)

    def retain_file(self, path: Path) -> None:
        """Protect a file from being replaced or removed.

        Args:
            path: A file that this run's outputs refer to.
        """
        self._retained_paths.add(path.resolve())

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Check that outputs can be published under their names.

        Args:
            names: Paths relative to `output_directory`.

        Raises:
            UserError: If a user's file has one of these paths, or that of a parent directory.
        """
        for name in names:
            path = self.output_directory / name
            blocking_path = next(filter(Path.is_file, path.parents), None)
            if blocking_path or not self._is_replaceable(name):
                raise _build_overwrite_error(blocking_path or path)

    def create_image_directory(self, name: str) -> Path:
        """Create a staged directory for generated images, with an `OUTPUT_MARKER`.

        The marker would hide a user's images from every reader, so if the output directory's
        `name` holds a user's files, the first available of `name_2`, `name_3`, ... is used.

        Args:
            name: The preferred path, relative to `output_directory`.

        Returns:
            The directory under `path`.
        """
        available_name = _find_available_name(name, self.can_mark_directory)
        if available_name != name:
            logger.warning(
                "%s holds other files, so the generated images are saved in %s.",
                self.output_directory / name,
                available_name,
            )
        directory = self.path / available_name
        directory.mkdir(parents=True, exist_ok=True)
        (directory / OUTPUT_MARKER).touch()
        return directory

    def can_mark_directory(self, name: str) -> bool:
        """Check that an `OUTPUT_MARKER` in a directory would hide no user's file.

        Args:
            name: A path relative to `output_directory`.

        Returns:
            Whether the directory is absent, is already marked, or holds no user's file.
        """
        directory = self.output_directory / name
        if not directory.is_dir():
            return not _path_exists(directory)
        return (directory / OUTPUT_MARKER).exists() or all(
            path.name.startswith(".") or self.is_generated((Path(name) / path.name).as_posix())
            for path in directory.iterdir()
        )

    def get_published_path(self, staged_path: Path) -> Path:
        """Map a staged path to its destination.

        Args:
            staged_path: A path under `path`.

        Returns:
            The same relative path under `output_directory`.
        """
        return self.output_directory / staged_path.relative_to(self.path)

    def publish(self) -> None:
        """Replace the previous run's files with the staged ones. `stage_outputs` calls this."""
        digests = self._hash_staged_files()
        replaced_names = [
            *filter(self._is_replaceable, self._previous_digests),
            self._manifest_name,
        ]
        manifest = {"format_version": MANIFEST_VERSION, "files": digests}
        write_json(self.path / self._manifest_name, manifest, indent=1)
        digests[self._manifest_name] = digest_file(self.path / self._manifest_name)
        write_json(self._journal_path, manifest)
        try:
            for name in replaced_names:
                if _path_exists(self.output_directory / name):
                    _move_file(self.output_directory / name, self._backup_directory / name)
            for name in digests:
                _move_file(self.path / name, self.output_directory / name)
            # This commits the transaction.
            self._journal_path.unlink()
        except BaseException:
            self._roll_back()
            raise
        self._remove_empty_directories(replaced_names)

    def _is_replaceable(self, name: str) -> bool:
        path = self.output_directory / name
        if not _path_exists(path):
            return True
        return self.is_generated(name) and path.resolve() not in self._retained_paths

    def _hash_staged_files(self) -> dict[str, str]:
        """Hash each staged file, after renaming any that would replace a user's file."""

        def is_available(candidate: str) -> bool:
            return self._is_replaceable(candidate) and not (self.path / candidate).exists()

        digests = {}
        for name in _list_files(self.path):
            if not self._is_replaceable(name):
                if Path(name).name == OUTPUT_MARKER:
                    continue
                # An error at this point would discard finished work.
                new_name = _find_available_name(name, is_available)
                _move_file(self.path / name, self.path / new_name)
                logger.warning(
                    "%s is kept, so the output is saved as %s.",
                    self.output_directory / name,
                    new_name,
                )
                name = new_name
            digests[name] = digest_file(self.path / name)
        return digests

    def _roll_back(self) -> None:
        """Undo an uncommitted `publish`. If this is interrupted, it can be run again."""
        if not self._journal_path.exists():
            return
        digests = _read_digests(self._journal_path)
        for name, digest in digests.items():
            was_published = not (self.path / name).exists()
            if was_published and _has_digest(self.output_directory / name, digest):
                _move_file(self.output_directory / name, self.path / name)
        self._remove_empty_directories(digests)
        for name in _list_files(self._backup_directory):
            if not _path_exists(self.output_directory / name):
                _move_file(self._backup_directory / name, self.output_directory / name)
        self._journal_path.unlink()

    def _delete_private_files(self) -> None:
        for directory in (self.path, self._backup_directory):
            if directory.exists():
                shutil.rmtree(directory)

    def _remove_empty_directories(self, file_names: Iterable[str]) -> None:
        parents = {parent for name in file_names for parent in Path(name).parents[:-1]}
        _remove_if_empty(self.output_directory / name for name in sorted(parents, reverse=True))


@contextmanager
def stage_outputs(
    output_directory: Path, command: str, manifest_name: str | None = None
) -> Iterator[OutputStage]:
    """Stage a command's files, and publish them if the block raises no exception.

    Args:
        output_directory: The destination. It is created if it is missing.
        command: Names the set of files. Sets of different names can share a directory.
        manifest_name: Relative to `output_directory`. By default, `.mmsmile-<command>.json`.

    Yields:
        The stage, under whose `path` the command writes its files.

    Raises:
        UserError: If `output_directory` is not writable, or another process holds its lock.
    """
    output_directory = output_directory.absolute()
    private_directory = output_directory / f".mmsmile-{command}{STAGING_SUFFIX}"
    new_directories = [path for path in private_directory.parents if not path.exists()]
    lock = FileLock(private_directory / "lock", timeout=0, thread_local=False)
    try:
        private_directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise UserError(
            f"Another process is writing the output of `{command}` to {output_directory}. "
            "Wait for it to exit, or choose another output directory."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot write to {output_directory}: {error.strerror}.") from error
    try:
        name = manifest_name or get_manifest_name(command)
        stage = OutputStage(output_directory, private_directory, name)
        yield stage
        stage.publish()
    finally:
        try:
            # After a failed rollback, the next run needs the journal and the backups.
            if not (private_directory / JOURNAL_FILE).exists():
                shutil.rmtree(private_directory, ignore_errors=True)
        finally:
            lock.release()
        _remove_if_empty(new_directories)


def get_manifest_name(command: str) -> str:
    """Get the default file name of a command's manifest.

    Args:
        command: The name passed to `stage_outputs`.

    Returns:
        `.mmsmile-<command>.json`.
    """
    return f".mmsmile-{command}.json"


def list_generated_files(output_directory: Path, command: str) -> list[Path]:
    """List the unedited outputs of a command.

    Args:
        output_directory: The directory passed to `stage_outputs`.
        command: The name passed to `stage_outputs`.

    Returns:
        The manifest followed by the outputs, or [] if there is no manifest.
    """
    manifest_path = output_directory / get_manifest_name(command)
    if not manifest_path.exists():
        return []
    digests = {
        output_directory / name: digest for name, digest in _read_digests(manifest_path).items()
    }
    return [manifest_path, *(path for path in digests if _has_digest(path, digests[path]))]


def require_replaceable_file(path: Path, is_generated: Callable[[Path], bool]) -> None:
    """Check that a command with a single output file may overwrite it.

    Args:
        path: The output file.
        is_generated: Returns whether a non-empty file's content shows that the command wrote it.

    Raises:
        UserError: If `path` is a directory, or holds a user's content.
    """
    if path.is_dir() or (path.exists() and path.stat().st_size and not is_generated(path)):
        raise _build_overwrite_error(path)


def _build_overwrite_error(path: Path) -> UserError:
    return UserError(
        f"Cannot overwrite {path}: it is not an unedited output of this command. "
        "Move it, or choose another output path."
    )


def _find_available_name(name: str, is_available: Callable[[str], bool]) -> str:
    """Return the first available of `a.txt`, `a_2.txt`, `a_3.txt`, ..."""
    if is_available(name):
        return name
    path = Path(name)
    candidates = (path.with_stem(f"{path.stem}_{number}").as_posix() for number in count(2))
    return next(filter(is_available, candidates))


def _read_digests(manifest_path: Path) -> dict[str, str]:
    if not manifest_path.exists():
        return {}
    manifest = read_typed_json(manifest_path, _Manifest, "a manifest of generated files")
    if manifest.format_version != MANIFEST_VERSION:
        raise UserError(
            f"{manifest_path} has format {manifest.format_version}, and this release reads format "
            f"{MANIFEST_VERSION}. Upgrade mmsmile."
        )
    # A manifest that came with a downloaded directory must not reach outside it.
    return {
        name: digest
        for name, digest in manifest.files.items()
        if not Path(name).is_absolute() and ".." not in Path(name).parts
    }


def _list_files(directory: Path) -> list[str]:
    paths = (path for path in directory.rglob("*") if path.is_symlink() or path.is_file())
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def _path_exists(path: Path) -> bool:
    """Unlike `Path.exists`, return True for a dangling symbolic link."""
    return path.is_symlink() or path.exists()


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and digest_file(path) == digest


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)


def _remove_if_empty(directories: Iterable[Path]) -> None:
    for directory in directories:
        with suppress(OSError):
            directory.rmdir()
