"""Maps the image URLs of Label Studio's tasks to local files. Nothing is downloaded."""

import re
from collections.abc import Mapping
from functools import cached_property
from os.path import isfile
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from mmsmile.datasets.formats.image_lookup import build_image_locator, list_image_directories
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import format_items
from mmsmile.utils.image_files import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, find_images

LOCAL_FILES_URL = "/data/local-files/?d="
LOCAL_FILES_PATTERN = re.compile(r".*?/data/local-files/?\?d=")
# Label Studio prefixes the name of an uploaded file with the start of a UUID.
UPLOAD_PATH = re.compile(r"(?:.*/)?upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)")


def find_image_url(data: Mapping[str, Any]) -> str:
    """Find the image among a task's fields, whose names the labeling config chooses.

    Args:
        data: The task's `data`, or a JSON-MIN row.

    Returns:
        The field `image`, or else the only field that names an image file.

    Raises:
        ValueError: If there are several such fields, or none.
    """
    if isinstance(data.get("image"), str):
        return data["image"]
    keys = [
        key
        for key, value in data.items()
        if isinstance(value, str)
        and PurePosixPath(_convert_to_path(value)).suffix.lower()
        in IMAGE_SUFFIXES | UNSUPPORTED_SUFFIXES
    ]
    if len(keys) != 1:
        raise ValueError(
            f"expected one image per task, but {len(keys)} of its fields ({format_items(data)}) "
            "name an image file"
        )
    return data[keys[0]]


class ImageLocator:
    """Locates the images of an export, in the directories of `list_image_directories`.

    Args:
        path: The JSON file.
    """

    def __init__(self, path: Path) -> None:
        self._directories = list_image_directories(path)
        self._locate_file = build_image_locator(self._directories, is_label_studio=True)

    @cached_property
    def _paths_by_upload_name(self) -> dict[str, set[Path]]:
        paths: dict[str, set[Path]] = {}
        for directory in self._directories:
            candidates: dict[str, set[Path]] = {}
            for path in find_images(directory, recursive=False):
                # Django renames an upload in this way: "my photo (1).jpg" is "my_photo_1.jpg".
                name = re.sub(r"[^-\w.]", "", normalize_class_name(path.name).replace(" ", "_"))
                candidates.setdefault(name, set()).add(path)
            paths = candidates | paths
        return paths

    def locate_image(self, url: str) -> str:
        """Locate a task's image.

        Args:
            url: A local-files, upload, cloud storage or web URL, or a path.

        Returns:
            The file with the longest matching path suffix or, for an upload, with its original
            name. If there is none, a path that does not exist.

        Raises:
            ValueError: If several files have the name of an upload.
        """
        file_name = _convert_to_path(url)
        for name in (file_name, url.replace("\\", "/")):
            if isfile(self._locate_file(name)):
                return self._locate_file(name)
        upload = UPLOAD_PATH.fullmatch(file_name)
        if upload:
            paths = sorted(self._paths_by_upload_name.get(normalize_class_name(upload[1]), ()))
            if len(paths) > 1:
                raise ValueError(f"its image {url} may be any of {format_items(paths)}")
            if paths:
                return str(paths[0])
        return self._locate_file(file_name.lstrip("/"))


def _convert_to_path(url: str) -> str:
    """Return the decoded path of a URL, without its scheme and query."""
    local_files = LOCAL_FILES_PATTERN.match(url)
    path = url[local_files.end() :] if local_files else url.partition("?")[0].split("://", 1)[-1]
    return unquote(path).replace("\\", "/")
