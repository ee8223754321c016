"""Finding the image that an annotation or a list entry refers to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from ghostgraft.workers.data.core.diagnostics import DatasetError, SourceLocation
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.path_names import count_common_prefix, infer_split, normalize_name


class ImageIndex:
    """Images by file name and stem. Names repeat across splits, and masks have the names of their photos."""

    def __init__(self, images: Sequence[Path], context: ReadContext) -> None:
        self.images = images
        self._context = context
        self._images_by_key: dict[str, list[Path]] = defaultdict(list)  # NAME, /NORMALIZED_NAME and DIRECTORY/NAME
        for image in images:
            self.add_name(image.stem, image)
            self.add_name(image.name, image)

    def add_name(self, name: str, image: Path) -> None:
        """Index `image` under `name`, a file name or stem by which an annotation may refer to it."""
        for key in (name, f"/{normalize_name(name)}", f"{normalize_name(image.parent.name)}/{name}"):
            if image not in self._images_by_key[key][-1:]:
                self._images_by_key[key].append(image)

    def get_candidates(self, name: str) -> list[Path]:
        """Return the images with exactly `name`, or else those with the same normalized name."""
        return self._images_by_key.get(name) or self._images_by_key.get(f"/{normalize_name(name)}", [])

    def find_image(self, names: Iterable[str], location: SourceLocation, path_text: str = "") -> Path | None:
        """Return the image that a reference means, or None. Raise DatasetError if that is ambiguous.

        Args:
            names: The file names or stems that the image may have. The first that matches any image is used.
            location: Where the reference is.
            path_text: The image's path as the reference gives it.
        """
        for name in names:
            candidates = self.get_candidates(name)
            if len(candidates) == 1:
                return candidates[0]
            if candidates:
                return self.choose_image(candidates, name, location, path_text)
        return None

    @allow_override
    def choose_image(self, candidates: Sequence[Path], name: str, location: SourceLocation, path_text: str) -> Path:
        """Return the image that an ambiguous reference means. Raise DatasetError for an unresolved tie.

        Candidates are ranked by the directories of `path_text`, then by split, then by proximity.

        Args:
            candidates: The images that are indexed under `name`.
            name: The file name or stem that matched.
            location: The source of the reference. Its file determines the split and the proximity.
            path_text: The image's path as the reference gives it, or "".
        """
        reference = PureWindowsPath(path_text)
        directories = [normalize_name(part) for part in reference.parts[:-1]]
        if directories:  # thousands of videos can each have a frame of this name
            candidates = self._images_by_key.get(f"{directories[-1]}/{name}") or candidates
        root_length = len(self._context.root.parts)
        split = infer_split([*location.file.parts[root_length:-1], location.file.stem])

        def compute_rank(image: Path) -> tuple[object, ...]:
            image_directories = [normalize_name(part) for part in image.parts[:-1]]
            common_tail_length = count_common_prefix([image_directories[::-1], directories[::-1]])
            is_same_split = infer_split(image.parts[root_length:-1]) == split
            return common_tail_length, is_same_split, *measure_proximity(image, location.file)

        best, *others = sorted(candidates, key=compute_rank, reverse=True)
        if not others or compute_rank(best) != compute_rank(others[0]):
            return best
        tied_images = (best, others[0])
        exact_matches = [image for image in tied_images if image.name == reference.name]
        if len(exact_matches) != 1:
            names = " or ".join(map(self._context.diagnostics.format_path, tied_images))
            raise DatasetError(location, f"could mean {names}. Rename or remove one.")
        return exact_matches[0]


def measure_proximity(image: Path, label_file: Path) -> tuple[int, bool]:
    """Return a sort key: the path components shared with `label_file`, then whether `image` is in an `images`."""
    return len({*image.parts} & {*label_file.parts}), "images" in image.parent.name.lower()
