"""How many shared people `msml-inspect --shared-with` finds, and what comparing many costs.

python -m benchmarks.overlap MODEL TRAINING_SET TEST_FILE
python -m benchmarks.overlap --people N

The test file must share nobody with the set. A third of the set's people have their faces dealt
into two halves, and the other people go to one half only.
"""

import argparse
import json
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from msml import Recognizer
from msml.data.formats import RecordSet, find_records
from msml.files import write_file
from msml.matching import find_shared_people
from msml.matching import shared_people as overlap
from msml.metrics.similarity import unit_length


def accuracy(model: Recognizer, records: Path, test: Path) -> dict[str, int]:
    faces, seen = RecordSet(find_records(records) or records), Counter[int]()
    with tempfile.TemporaryDirectory() as folder:
        for data, label in map(faces.encoded, range(len(faces))):
            half = label % 3 - 1 if label % 3 else seen[label] % 2
            write_file(Path(folder, str(half), str(label), f"{seen[label]}.jpg"), data)
            seen[label] += 1
        listed = find_shared_people(model, Path(folder, "0"), Path(folder, "1")).shared
    found = sum(row.person == row.other_person for row in listed)
    with_test = find_shared_people(model, records, test)
    return {
        "shared": sum(count > 1 and not label % 3 for label, count in seen.items()),
        "found": found,
        "false": len(listed) - found,
        "people_in_test": list(with_test.people.values())[1],
        "false_with_test": len(with_test.shared),
    }


def cost(people: int) -> dict[str, int]:
    """Of comparing two sets of random embeddings, on Linux."""
    rng = np.random.default_rng(0)
    sets = [unit_length(rng.standard_normal((people, 512), np.float32)) for _ in range(2)]
    start = time.process_time()
    overlap._matches(sets[0], sets[1], None, adapts=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"cpu_seconds": round(time.process_time() - start), "peak_mb": peak // 1000}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measure the search for shared people.")
    parser.add_argument("paths", type=Path, nargs="*", metavar="MODEL TRAINING_SET TEST_FILE")
    parser.add_argument("--people", type=int, default=50_000)
    args = parser.parse_args()
    if args.paths:
        print(json.dumps(accuracy(Recognizer.load(args.paths[0]), *args.paths[1:])))
    else:
        print(json.dumps(cost(args.people)))
