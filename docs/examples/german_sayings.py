"""Makes corpus/, train.csv and test.csv from the German sayings in Debian's fortunes-de.

A saying's label is the collection that the package's maintainers filed it in. No labelled saying
goes into the corpus.
"""

import csv
import random
import sys
from pathlib import Path

LABELS = ("zitate", "witze", "fussball", "woerterbuch", "ms")
ROWS_PER_LABEL = 150

collections = {
    path.stem: [" ".join(text.split()) for text in path.read_text("utf-8").split("\n%\n")]
    for path in sorted(Path(sys.argv[1]).rglob("*.u8"))
}
labelled = {
    text: label
    for label in LABELS
    for text in random.Random(0).sample(list(filter(None, collections[label])), ROWS_PER_LABEL)
}
rows = list(labelled.items())
for name, part in {"train.csv": rows[1::3] + rows[2::3], "test.csv": rows[::3]}.items():
    with open(name, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *part])
Path("corpus").mkdir()
for name, texts in collections.items():
    kept = [text for text in texts if text not in labelled]
    Path("corpus", f"{name}.txt").write_text("\n\n".join(kept), encoding="utf-8")
