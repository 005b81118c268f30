"""The earlier place of `FolderSet`."""

from msml.data.formats.folders import FolderSet

__all__ = ["FolderSet"]
