"""Pairs a YOLO dataset's images with their annotation files, and rejects unmatched files."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from mmsmile.datasets.formats.sidecars import is_annotation_file, require_single_format
from mmsmile.datasets.formats.splits import index_subdirectories, list_subdirectories
from mmsmile.datasets.formats.yolo.class_names import NAME_LIST_FILES
from mmsmile.utils.class_names import normalize_class_name
from mmsmile.utils.errors import UserError, format_items
from mmsmile.utils.files import read_text
from mmsmile.utils.image_files import find_files, find_images, walk_files


def match_annotation_files(
    images: Sequence[Path], locations: Sequence[Path], source: str
) -> dict[Path, Path | None]:
    """Find each image's annotation file by its stem.

    Args:
        images: The images of one split.
        locations: The directories and image lists that `images` came from.
        source: The dataset, for error messages.

    Returns:
        The annotation file or None for each image, in the order of `images`.

    Raises:
        UserError: If an annotation file belongs to no image, or to two.
    """
    images_by_directory = _group_by_directory(images)
    annotation_paths: dict[Path, Path | None] = {}
    unmatched_paths: set[Path] = set()
    for directory, selected_images in images_by_directory.items():
        paths_by_stem = _index_annotation_files(directory)
        # Another split's list may name the directory's other images.
        all_images = {*find_images(directory, recursive=False), *selected_images}
        matches = _match_stems(all_images, paths_by_stem)
        unmatched_paths.update(set(paths_by_stem.values()).difference(matches.values()))
        annotation_paths |= {image: matches[image] for image in selected_images}
    # A subdirectory of `labels` whose images are all missing.
    visited_directories = set(map(_find_label_directory, images_by_directory))
    for location in filter(Path.is_dir, locations):
        label_root = _find_label_directory(index_subdirectories(location).get("images", location))
        if label_root:
            paths = walk_files(label_root, {".txt"})
            unmatched_paths.update(path for path in paths if path.parent not in visited_directories)
    orphans = sorted(filter(is_annotation_file, unmatched_paths))
    if orphans:
        raise UserError(
            f"{source}: these annotation files have no image of the same name: "
            f"{format_items(orphans)}. Restore or rename their images, or remove the files."
        )
    images_by_path: dict[Path, Path] = {}
    for image, path in annotation_paths.items():
        if path and images_by_path.setdefault(path, image) != image:
            raise UserError(
                f"{path} may belong to {images_by_path[path]} or to {image}. Move one of them."
            )
    return {image: annotation_paths[image] for image in images}


def require_no_misplaced_files(
    unannotated_images: Sequence[Path], annotation_paths: dict[Path, Path | None]
) -> None:
    """Check that no image's annotation file is in another format or directory.

    The objects of such an image would be learned as background.

    Args:
        unannotated_images: The images for which no annotation file was found.
        annotation_paths: The result of `match_annotation_files`.

    Raises:
        UserError: If one of the images has such a file.
    """
    annotated_directories = {image.parent for image, path in annotation_paths.items() if path}
    list_orphans = cache(_list_orphans)
    for directory, images in _group_by_directory(unannotated_images).items():
        require_single_format(images, "YOLO", _find_label_directory(directory))
        image_root = _find_image_root(directory)
        if image_root is None:
            continue
        label_root = _find_label_directory(image_root)
        orphans = list(list_orphans(label_root, image_root)) if label_root else []
        if directory not in annotated_directories:
            # The directory of its annotation files may be misnamed.
            subpath = directory.absolute().relative_to(image_root)
            for sibling in list_subdirectories(image_root.parent):
                orphans += _list_orphans(sibling / subpath, None, recursive=False)
        images_by_stem = {image.stem: image for image in images}
        for path in orphans:
            if path.stem in images_by_stem and is_annotation_file(path):
                image = images_by_stem[path.stem]
                expected = image_root.with_name("labels") / image.absolute().relative_to(image_root)
                raise UserError(
                    f"{image} has no annotation file, and {path} has no image. Move that file to "
                    f"{expected.with_suffix('.txt')}, or remove it if the image has no objects."
                )


def _group_by_directory(images: Iterable[Path]) -> dict[Path, list[Path]]:
    images_by_directory: dict[Path, list[Path]] = {}
    for image in images:
        images_by_directory.setdefault(image.parent, []).append(image)
    return images_by_directory


def _match_stems(images: Iterable[Path], paths_by_stem: dict[str, Path]) -> dict[Path, Path | None]:
    """Match by stem. Letter case is ignored only for a file that matches no image exactly."""
    stems = {image: normalize_class_name(image.stem) for image in images}
    unmatched_stems = paths_by_stem.keys() - set(stems.values())
    paths_by_casefolded_stem = {stem.casefold(): paths_by_stem[stem] for stem in unmatched_stems}
    return {
        image: paths_by_stem.get(stem) or paths_by_casefolded_stem.get(stem.casefold())
        for image, stem in stems.items()
    }


def _list_orphans(root: Path, image_root: Path | None, recursive: bool = True) -> list[Path]:
    """List the text files under `root` with no image beside them or under `image_root`."""

    @cache
    def list_image_stems(directory: Path) -> set[str]:
        images = find_images(directory, recursive=False)
        if image_root:
            images += find_images(image_root / directory.relative_to(root), recursive=False)
        return {image.stem for image in images}

    paths = find_files(root, {".txt"}, recursive)
    return [path for path in paths if path.stem not in list_image_stems(path.parent)]


def _find_image_root(image_directory: Path) -> Path | None:
    """Return the absolute path up to its last `images`."""
    absolute = image_directory.absolute()
    for path in (absolute, *absolute.parents):
        if path.name.lower() == "images":
            return path
    return None


def _find_label_directory(image_directory: Path) -> Path | None:
    """Return the path with `labels` in place of its last `images`."""
    image_root = _find_image_root(image_directory)
    if image_root is None:
        return None
    root = index_subdirectories(image_root.parent).get("labels")
    return root / image_directory.absolute().relative_to(image_root) if root else None


def _index_annotation_files(image_directory: Path) -> dict[str, Path]:
    """Return the text files beside the images and in their `labels` directory, by stem."""
    paths_by_stem: dict[str, Path] = {}
    for directory in filter(None, (_find_label_directory(image_directory), image_directory)):
        for path in walk_files(directory, {".txt"}, recursive=False):
            if path.name in NAME_LIST_FILES:
                continue
            first = paths_by_stem.setdefault(normalize_class_name(path.stem), path)
            is_duplicate = first != path and is_annotation_file(path)
            if is_duplicate and read_text(path).split() != read_text(first).split():
                raise UserError(f"{first} and {path} annotate one image differently. Remove one.")
    return paths_by_stem
