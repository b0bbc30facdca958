import pytest

from feature_frontend.errors import InputError
from feature_frontend.sources.index_files import read_stamped_files


def read_rows(tmp_path, lines):
    (tmp_path / "data.csv").write_text("\n".join(lines))
    rows = read_stamped_files(tmp_path / "data.csv", tmp_path, r"(\d+)\t(.+)", "1,a.png", 1)
    return [(stamp_ns, path.name) for stamp_ns, path in rows]


@pytest.mark.parametrize("line_number", [2, 3])
@pytest.mark.parametrize("stamp", ["", "nan", "#VALUE!", "#N/A", "#DIV/0!", "########", "-5"])
def test_row_with_a_bad_stamp_is_an_error(tmp_path, stamp, line_number):
    lines = ["#timestamp [ns],filename", "1,a.png"]
    lines.insert(line_number - 1, f"{stamp},b.png")
    with pytest.raises(InputError, match=f"line {line_number}: expected"):
        read_rows(tmp_path, lines)


def test_titles_and_comments_are_skipped(tmp_path):
    lines = ["Camera log", "#####", "stamp,cam0", "1,a.png", "#2,b.png", "####,,", "3,c.png"]
    assert read_rows(tmp_path, lines) == [(1, "a.png"), (3, "c.png")]
