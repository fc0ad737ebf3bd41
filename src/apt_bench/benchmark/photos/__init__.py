"""Labelled photos from folders, tables, stored sets and `datasets`, all read in one way."""

from apt_bench.benchmark.photos.listing import list_files
from apt_bench.benchmark.photos.opening import open_photos
from apt_bench.benchmark.photos.reading import UnreadablePhoto, read_photo
from apt_bench.benchmark.photos.source import Photo, PhotoOptions, PhotoSource

__all__ = [
    "Photo",
    "PhotoOptions",
    "PhotoSource",
    "UnreadablePhoto",
    "list_files",
    "open_photos",
    "read_photo",
]
