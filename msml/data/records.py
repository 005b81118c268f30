"""The earlier place of `RecordSet`."""

from msml.data.formats.record_set import RecordSet

__all__ = ["RecordSet"]
