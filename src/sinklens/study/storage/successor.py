"""Replacing a run. Its successor is computed in a folder within it, and moves in once it is whole.

One rename decides which of the two the folder holds, so a kill at any moment leaves one whole run.
"""

import shutil
from pathlib import Path

from sinklens.results.files import write_atomically
from sinklens.results.runs import MANIFEST, SUCCESSOR, WHOLE_SUCCESSOR, read_manifest
from sinklens.study.storage import folder as folders


def newest(out: Path) -> Path:
    """Return the folder of the run's successor if it has one, and otherwise its own."""
    return out / SUCCESSOR if (out / SUCCESSOR / MANIFEST).exists() else out


def replace_run(out: Path) -> None:
    """Put the successor in the run's place. The caller holds the lock on the run's manifest."""
    folders.check_free(out, read_manifest(out), read_manifest(out / SUCCESSOR))
    (out / SUCCESSOR).rename(out / WHOLE_SUCCESSOR)
    finish_replacing(out)


def finish_replacing(out: Path) -> None:
    """Move in a whole successor, if there is one, and clear what a kill left of any other."""
    whole = out / WHOLE_SUCCESSOR
    if (whole / MANIFEST).exists():
        listed = folders.files_of(read_manifest(whole))
        new_files = {name for name in listed if (whole / name).exists()}
        old_files = folders.files_of(read_manifest(out, follow=False))
        folders.remove(out, old_files - new_files)
        # They are copied, since readers use the successor's folder until its manifest is gone.
        for name in [*sorted(new_files - {MANIFEST}), MANIFEST]:
            write_atomically(out / name, (whole / name).read_bytes())
    discard(whole)
    if newest(out) == out:
        discard(out / SUCCESSOR)


def discard(successor: Path) -> None:
    if successor.is_dir():
        folders.remove(successor, [MANIFEST])
        shutil.rmtree(successor)
