import pytest

from feature_frontend.errors import InputError
from feature_frontend.sources.image_directory import list_images


def create_files(directory, names):
    for name in names:
        (directory / name).touch()


@pytest.mark.parametrize(
    "stems",
    [
        [f"frame.{number}" for number in range(1, 13)],
        [f"cam0.{number}" for number in range(1, 13)],
        [f"2024.01.05-{number}" for number in range(1, 13)],
        [f"v1.2.{number}" for number in (1, 2, 11)],
        [f"take1e{number}" for number in (1, 2, 400, 1000)],
        ["100.50000000", "100.100000000", "101.0"],  # Seconds and unpadded nanoseconds.
        ["t_0.05", "t_0.1", "t_0.15", "t_1", "t_1.2"],
        ["999999999999999998", "999999999999999999", "1000000000000000000"],
    ],
    ids=lambda stems: stems[0],
)
def test_images_are_in_numeric_order(tmp_path, caplog, stems):
    create_files(tmp_path, [f"{stem}.png" for stem in stems])
    assert [path.stem for path in list_images(str(tmp_path))] == stems
    assert not caplog.text


def test_ambiguous_order_is_reported(tmp_path, caplog):
    create_files(tmp_path, ["1.5.png", "1.25.png"])
    assert [path.stem for path in list_images(tmp_path)] == ["1.25", "1.5"]
    assert "1.25.png precedes 1.5.png" in caplog.text


def test_unsupported_images_are_reported(tmp_path, caplog):
    create_files(tmp_path, ["1.HEIC", "2.exr", "camera.yaml", "notes.txt"])
    with pytest.raises(InputError, match=r"2 images .* unsupported format, such as 1\.HEIC"):
        list_images(tmp_path)
    create_files(tmp_path, ["3.jfif"])
    assert list_images(tmp_path) == [tmp_path / "3.jfif"]
    assert "2 images" in caplog.text
