import pytest
import tiny
from study.panels import ODD, copy_of

from apt_bench import Study

CLASSES = (ODD, "bee & <b>wasp</b>", "<!--<script>", "=dog", "élan")


@pytest.fixture(scope="session")
def sets(tmp_path_factory):
    """Two sets of the same 10 photos, of which 8 are edited. The edits of even photos fool the model."""
    root = tmp_path_factory.mktemp("sets")

    def change(index, row):
        status = row.status if row.status == "skipped" else "resisted" if index % 2 else "fooled"
        return {"label": index % 5, "status": status, "author": f"{ODD} {index}"}

    plain = [tiny.image_set(root / f"plain-{seed}", 10, seed=seed) for seed in range(2)]
    return [
        copy_of(each, root / name, change, classes=CLASSES)
        for each, name in zip(plain, ("first_set", "second_set"), strict=True)
    ]


@pytest.fixture(scope="session")
def study(sets, tmp_path_factory):
    return Study.export(sets, tmp_path_factory.mktemp("study"), choices=3)
