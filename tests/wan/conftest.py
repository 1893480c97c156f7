import pytest

from tests.wan.setups import stand_in_encoders, write_moving_clip, write_pipeline

requests = pytest.fixture(scope="module")(stand_in_encoders)


@pytest.fixture(scope="module")
def root(tmp_path_factory, requests):
    """Holds `pipeline` and `clips`."""
    write_pipeline((root := tmp_path_factory.mktemp("wan")) / "pipeline")
    for name in ("kite", "boat", "fox"):
        write_moving_clip(root / "clips" / f"{name}.mp4", 10, 48, 72)
    return root
