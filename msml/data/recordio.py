"""The earlier place of `write_records`."""

from msml.data.formats.recordio import write_records

__all__ = ["write_records"]
