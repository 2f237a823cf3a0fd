"""How many real, merged performance fixes does `flopsan check` foresee?

Usage: python benchmarks/fixes.py FOLDER [LIST]

LIST, by default ../shared/fixes.tsv, has a row for each fix. FOLDER/N holds the file of row N, as it was
before the fix. Each is checked alone, with the defaults. A hit names the row's rule within three lines of its
line.
"""

import csv
import shutil
import sys
import tempfile
from pathlib import Path

from flopsan import api

NEAR = 3


def main(folder, listing):
    with listing.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    hits, counts = 0, {}
    for number, row in enumerate(rows, 1):
        source = folder / str(number) / Path(row["file"]).name
        with tempfile.TemporaryDirectory() as alone:
            findings = api.check(
                [shutil.copy(source, alone)], confidence="low", cache=False, cwd=alone
            ).findings
        shown = [each for each in findings if each.confidence != "low"]
        counts[row["parent"], row["file"]] = len(shown), source.read_bytes().count(b"\n")
        line = int(row["line_in_parent"])
        near = [each for each in findings if each.rule == row["rule"] and abs(each.line - line) <= NEAR]
        hit = any(each in shown for each in near)
        hits += hit
        print(
            f"{number:3} {'hit' if hit else 'low' if near else 'miss':4} {len(shown):3} findings  "
            f"{row['rule']:22} {row['file']}:{line}"
        )
    found, lines = map(sum, zip(*counts.values(), strict=True))
    print(f"{hits} of {len(rows)} hit, with {1000 * found / lines:.1f} findings in 1,000 lines.")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    default = Path(__file__).resolve().parents[2] / "shared" / "fixes.tsv"
    main(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else default)
