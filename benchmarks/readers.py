"""One of the readers that ours is compared with, in an environment of its own.

python readers.py mxnet|dali IMAGES.rec BATCH: reads that many batches for each number on its input.
"""

import sys
from collections.abc import Callable


def mxnet_reader(records: str, batch_size: int) -> Callable[[], object]:
    import mxnet

    reader = mxnet.io.ImageRecordIter(
        path_imgrec=records,
        data_shape=(3, 112, 112),
        batch_size=batch_size,
        preprocess_threads=1,
        prefetch_buffer=1,
        dtype="uint8",
    )

    def read() -> object:
        try:
            return reader.next().data[0].wait_to_read()
        except StopIteration:
            reader.reset()
            return read()

    return read


def dali_reader(records: str, batch_size: int) -> Callable[[], object]:
    from nvidia.dali import Pipeline, fn

    pipeline = Pipeline(batch_size, num_threads=1, device_id=None, prefetch_queue_depth=1)
    with pipeline:
        encoded, labels = fn.readers.mxnet(path=records, index_path=records[:-3] + "idx")
        pipeline.set_outputs(fn.decoders.image(encoded, device="cpu"), labels)
    pipeline.build()
    return pipeline.run


if __name__ == "__main__":
    name, records, batch_size = sys.argv[1:]
    read = {"mxnet": mxnet_reader, "dali": dali_reader}[name](records, int(batch_size))
    for line in sys.stdin:
        for _ in range(int(line)):
            read()
        print("done", flush=True)
